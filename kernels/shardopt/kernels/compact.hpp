#pragma once

// State in fewer bytes: masters that share their upper halves with bf16 weights, and bf16 moments.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardopt/core/attributes.hpp>
#include <shardopt/kernels/arguments.hpp>
#include <shardopt/kernels/lanes/lane.hpp>

namespace shardopt::kernels {

/// A lane's floats as integers. The compiler's own operators work on a word, be it one integer or a vector.
template <Lane V>
struct Bits {
  using Word = typename V::Word;
  static constexpr std::size_t kWords = sizeof(V) / sizeof(Word);  // NOLINT(bugprone-sizeof-expression)

  Word words[kWords];

  template <class Other>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static Bits of(const Other& other) {
    return __builtin_bit_cast(Bits, other);
  }
  [[nodiscard]] SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V lane() const { return __builtin_bit_cast(V, *this); }
};

inline constexpr std::uint32_t kHalfStep = 0x8000;  // between two neighbours in bf16

/// Leaves a NaN nothing to carry into its upper half, and sets its quiet bit there, so that both halves stay NaN.
template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V with_plain_nans(const V& value) {
  auto bits = Bits<V>::of(value);
  for (auto& word : bits.words) {
    const typename V::Word is_nan = (detail::kExponentMask - (word & ~detail::kSignMask)) >> 31;
    word = (word & ~(is_nan << 15)) | is_nan << 22;
  }
  return bits.lane();
}

/// Of a result. A CPU's vectors make only plain NaNs, but a GPU's scalars set every bit.
template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE Bits<V> bits_to_round(const V& value) {
  return Bits<V>::of(Bits<V>::kWords == V::kWidth ? with_plain_nans(value) : value);
}

/// Adds half a step to the magnitude, which makes the upper half the nearest bf16, with ties away from zero. Taking it
/// off again gives the float back, whereas ties to even would need a 17th bit.
template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V shift_for_split(const V& value) {
  auto bits = bits_to_round(value);
  for (auto& word : bits.words) word += kHalfStep;
  return bits.lane();
}

template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V load_master(const Masters& from, std::size_t index) {
  if (from.lower_halves == nullptr) return V::load(reinterpret_cast<const float*>(from.data) + index);
  auto bits = Bits<V>::of(V::load(reinterpret_cast<const BFloat16*>(from.data) + index));
  const auto lower = Bits<V>::of(V::load_lower(from.lower_halves + index));
  for (std::size_t k = 0; k < Bits<V>::kWords; ++k) bits.words[k] += lower.words[k] - kHalfStep;
  return bits.lane();
}

template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void store_master(const V& value, const Masters& to, std::size_t index) {
  if (to.lower_halves == nullptr) return value.store(reinterpret_cast<float*>(to.data) + index);
  const V shifted = shift_for_split(value);
  shifted.store_upper(reinterpret_cast<BFloat16*>(to.data) + index);
  shifted.store_lower(to.lower_halves + index);
}

/// A bijection in which each bit of the input reaches all of the output. The constants are MurmurHash3's.
SHARDOPT_HOST_DEVICE inline void scramble(std::uint32_t& word) {
  word = (word ^ word >> 16) * 0x85EB'CA6BU;
  word = (word ^ word >> 13) * 0xC2B2'AE35U;
  word ^= word >> 16;
}

/// An element's noise is a bijection of its number: the origin of its tensor and step, plus its index in the tensor. So
/// it depends neither on the layout nor on the order of the tensors.
inline std::uint32_t noise_origin_of(std::string_view name, std::uint32_t seed) {
  scramble(seed);
  for (const char letter : name) scramble(seed += static_cast<unsigned char>(letter));
  return seed;
}

SHARDOPT_HOST_DEVICE inline std::uint32_t noise_origin_at(std::uint32_t origin, std::uint64_t step) {
  auto offset = static_cast<std::uint32_t>(step);
  scramble(offset);
  return origin + offset;
}

/// Stochastic rounding. Rounding to nearest would stop a second moment from decaying: at a beta2 of 0.999 it moves by
/// less than half a step of bf16.
template <Lane V>
class Noise {
 public:
  /// `first` is the number of the lane's first element.
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE explicit Noise(std::uint32_t first) {
    constexpr Counting kCounting;
    bits_ = Bits<V>::of(kCounting);
    for (auto& word : bits_.words) word += first * kSpread;
  }

  /// Adds 16 random bits below bf16's last place, so that the upper half is right on average. Moments come in order.
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V add_to(const V& value, std::size_t moment) {
    auto sum = bits_to_round(value);
    for (std::size_t k = 0; k < Bits<V>::kWords; ++k) {
      // A light mix will do: each step starts from a well scrambled number, and this only sets neighbours apart.
      if (moment % 2 == 0) bits_.words[k] = (bits_.words[k] ^ bits_.words[k] >> 15) * kSpread;
      sum.words[k] += moment % 2 == 0 ? bits_.words[k] & 0xFFFFU : bits_.words[k] >> 16;
    }
    return sum.lane();
  }

 private:
  static constexpr std::uint32_t kSpread = 0x9E37'79B1;  // a prime near 2^32 over the golden ratio

  struct Counting {
    std::uint32_t numbers[V::kWidth]{};

    SHARDOPT_HOST_DEVICE constexpr Counting() {
      for (std::uint32_t k = 0; k < V::kWidth; ++k) {
        if constexpr (requires { V::element_at(k); })
          numbers[k] = static_cast<std::uint32_t>(V::element_at(k)) * kSpread;
        else
          numbers[k] = k * kSpread;
      }
    }
  };

  Bits<V> bits_;
};

}  // namespace shardopt::kernels
