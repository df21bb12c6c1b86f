#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numbers>
#include <span>
#include <string_view>
#include <utility>

#include <shardopt/core/setting.hpp>
#include <shardopt/engine/engine.hpp>

namespace shardopt {

/// Initial values for a tensor. Each depends only on the seed, the tensor's name and the element's index, so a model
/// starts the same at any world size and with its tensors in any order.
class Distribution {
 public:
  static Distribution constant(double value) { return {Kind::Constant, check_finite("the constant", value), 0}; }

  static Distribution normal(double mean, double standard_deviation) {
    Setting{"the standard deviation", standard_deviation}.check();
    return {Kind::Normal, check_finite("the mean", mean), standard_deviation};
  }

  static Distribution uniform(double low, double high) {
    Setting{"the upper bound", high, check_finite("the lower bound", low)}.check();
    return {Kind::Uniform, low, high - low};
  }

  /// Sets `values` to the elements from `first` on.
  void fill(std::uint64_t seed, std::string_view name, std::size_t first, std::span<float> values) const {
    if (kind_ == Kind::Constant) return std::fill(values.begin(), values.end(), static_cast<float>(offset_));
    std::uint64_t key = mix_bits(seed);
    for (const char character : name) key = mix_bits(key + static_cast<unsigned char>(character));
    // One draw gives the elements 2k and 2k + 1.
    std::pair<float, float> pair;
    for (std::size_t index = first; index < first + values.size(); ++index) {
      if (index == first || index % 2 == 0) pair = draw_pair(mix_bits(key + mix_bits(index / 2)));
      values[index - first] = static_cast<float>(std::fma(scale_, index % 2 == 0 ? pair.first : pair.second, offset_));
    }
  }

 private:
  enum class Kind : std::uint8_t { Constant, Normal, Uniform };

  Distribution(Kind kind, double offset, double scale) : kind_(kind), offset_(offset), scale_(scale) {}

  static double check_finite(std::string_view name, double value) {
    Setting{name, value, -Setting::kUnbounded}.check();
    return value;
  }

  // One step of SplitMix64.
  static std::uint64_t mix_bits(std::uint64_t word) {
    word += 0x9E37'79B9'7F4A'7C15;
    word = (word ^ word >> 30) * 0xBF58'476D'1CE4'E5B9;
    word = (word ^ word >> 27) * 0x94D0'49BB'1331'11EB;
    return word ^ word >> 31;
  }

  // Two values in [0, 1), or two standard normal ones by the Box-Muller transform.
  [[nodiscard]] std::pair<float, float> draw_pair(std::uint64_t bits) const {
    const float first = static_cast<float>(bits >> 40) * 0x1p-24F;
    const float second = static_cast<float>(bits & 0xFF'FFFF) * 0x1p-24F;
    if (kind_ == Kind::Uniform) return {first, second};
    const float radius = std::sqrt(-2 * std::log(1 - first));
    const float angle = 2 * std::numbers::pi_v<float> * second;
    return {radius * std::cos(angle), radius * std::sin(angle)};
  }

  Kind kind_;
  double offset_, scale_;
};

/// For `initialize`: fills each tensor from the distribution that `choose` gives it. It borrows `model`.
inline Initializer make_initializer(const Model& model, std::uint64_t seed,
                                    std::function<Distribution(const TensorSpec&)> choose) {
  return [&model, seed, choose = std::move(choose)](TensorId tensor, std::size_t first, std::span<float> values) {
    choose(model[tensor]).fill(seed, model[tensor].name, first, values);
  };
}

}  // namespace shardopt
