#include <bit>
#include <cmath>
#include <random>

#include <Eigen/Core>
#include <doctest/doctest.h>

#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/exact_sum.hpp>
#include <shardopt/kernels/rules/adam.hpp>

using namespace shardopt;

namespace {

template <class Ours, class Oracle>
bool agrees(float value) {
  const float ours = Ours(value);
  const auto theirs = static_cast<float>(Oracle(value));
  return std::isnan(value) ? std::isnan(ours) : detail::bits_of(ours) == detail::bits_of(theirs);
}

/// Counts disagreements at every value of the format, halfway to the next, and one float to either side of both.
template <class Ours, class Oracle>
int disagreements() {
  int count = 0;
  for (std::uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const float value = std::bit_cast<Ours>(static_cast<std::uint16_t>(bits));
    const auto widened = static_cast<float>(Eigen::numext::bit_cast<Oracle>(static_cast<std::uint16_t>(bits)));
    count += value == widened || (std::isnan(value) && std::isnan(widened)) ? 0 : 1;
    const float next = std::bit_cast<Ours>(static_cast<std::uint16_t>(bits + 1));
    for (const float point : {value, value / 2 + next / 2}) {
      for (const std::uint32_t nudge : {~0U, 0U, 1U}) {
        count += agrees<Ours, Oracle>(detail::float_from(detail::bits_of(point) + nudge)) ? 0 : 1;
      }
    }
  }
  std::mt19937 random(1);
  for (int sample = 0; sample < 200'000; ++sample) {
    count += agrees<Ours, Oracle>(detail::float_from(static_cast<std::uint32_t>(random()))) ? 0 : 1;
  }
  return count;
}

}  // namespace

TEST_CASE("16-bit formats round as Eigen's do") {
  CHECK(disagreements<BFloat16, Eigen::bfloat16>() == 0);
  CHECK(disagreements<Float16, Eigen::half>() == 0);
  CHECK(Float16(65519.0F) == 65504.0F);
  CHECK(std::isinf(Float16(65520.0F)));
}

TEST_CASE("the exact sum loses nothing, at any magnitude") {
  kernels::ExactSum sum{};
  sum.add(0x1p24F);
  for (int term = 0; term < 1000; ++term) sum.add(0x1p-20F);
  CHECK(sum.value() == 0x1p24 + 1000 * 0x1p-20);

  for (const float term : {0.0F, 0x1p-149F, 0x1.8p-127F, 0x1p-126F, 1.1F, 0x1.fffffep127F}) {
    kernels::ExactSum triple{};
    for (int count = 0; count < 3; ++count) triple.add(term);
    CHECK(triple.is_finite());
    CHECK(triple.value() == 3 * static_cast<double>(term));
  }
  for (const float term : {HUGE_VALF, NAN, -NAN}) {
    kernels::ExactSum spoiled{};
    spoiled.add(term);
    CHECK(!spoiled.is_finite());
  }
}

TEST_CASE("bias corrections are right at any step count") {
  for (const std::uint64_t step : {1UL, 2UL, 7UL, 1000UL, 123'457UL, 1UL << 40}) {
    const Adam adam = Adam::for_step({.lr = 1, .beta1 = 0.9, .beta2 = 0.99999}, step);
    const auto t = static_cast<double>(step);
    CHECK(adam.negative_step_size == doctest::Approx(-1 / (1 - std::pow(0.9, t))).epsilon(1e-7));
    CHECK(adam.inverse_root_correction2 == doctest::Approx(1 / std::sqrt(1 - std::pow(0.99999, t))).epsilon(1e-7));
  }
}

TEST_CASE("infinities and NaN are counted in every format, wherever they lie") {
  for (const Format format : {Format::Fp32, Format::Bf16, Format::Fp16}) {
    visit_format(format, [&]<class T>(std::type_identity<T>) {
      std::vector<T> values;
      std::size_t expected = 0, wrong = 0;
      for (std::uint32_t upper = 0; upper < 0x10000; ++upper) {
        if constexpr (std::same_as<T, float>)
          values.push_back(detail::float_from(upper << 16 | 0x7F80));
        else
          values.push_back(std::bit_cast<T>(static_cast<std::uint16_t>(upper)));
        expected += std::isfinite(static_cast<float>(values.back())) ? 0U : 1U;
        if (upper % 127 == 0 && detail::count_not_finite(elements_of(values.data(), values.size())) != expected)
          ++wrong;
      }
      CHECK(expected > 0);
      CHECK(wrong == 0);
    });
  }
}
