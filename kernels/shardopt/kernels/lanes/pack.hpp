#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/cuda/instructions.hpp>
#include <shardopt/kernels/lanes/scalar.hpp>

namespace shardopt::kernels {

/// The lane of a CUDA thread: 4 or 8 scalars, which move with vector accesses. Addresses must be multiples of the
/// pack's size in memory, or of `kMaxAccessBytes` if that is smaller.
template <std::size_t Width, CacheHint LoadHint, CacheHint StoreHint>
struct PackLane {
  using V = PackLane;
  using Word = std::uint32_t;
  static constexpr std::size_t kWidth = Width;

  ScalarLane lanes[kWidth];

  PackLane() = default;
  SHARDOPT_HOST_DEVICE explicit PackLane(float scalar) {
    for (ScalarLane& lane : lanes) lane.value = scalar;
  }

  template <Element T>
  SHARDOPT_HOST_DEVICE static V load(const T* from) {
    if constexpr (std::same_as<T, float>) {
      return __builtin_bit_cast(V, (load_words<kWidth, LoadHint>(from)));
    } else {
      const Pairs pairs = load_words<kWidth / 2, LoadHint>(from);
      return make([&](std::size_t k) { return ScalarLane(widen_half<T>(pairs.words[k / 2], k % 2 == 1)); });
    }
  }

  SHARDOPT_HOST_DEVICE static V load_lower(const BFloat16* from) {
    const Pairs pairs = load_words<kWidth / 2, LoadHint>(from);
    return make(
        [&](std::size_t k) { return ScalarLane(detail::float_from(pairs.words[k / 2] >> k % 2 * 16 & 0xFFFFU)); });
  }

  template <Element T>
  SHARDOPT_HOST_DEVICE void store(T* to) const {
    if constexpr (std::same_as<T, float>) {
      store_words<StoreHint>(to, __builtin_bit_cast(Words<kWidth>, *this));
    } else {
      store_pairs(to, [](float even, float odd) { return narrow_pair<T>(even, odd); });
    }
  }

  SHARDOPT_HOST_DEVICE void store_upper(BFloat16* to) const {
    store_pairs(
        to, [](float even, float odd) { return detail::bits_of(even) >> 16 | (detail::bits_of(odd) & 0xFFFF'0000U); });
  }

  SHARDOPT_HOST_DEVICE void store_lower(BFloat16* to) const {
    store_pairs(to,
                [](float even, float odd) { return (detail::bits_of(even) & 0xFFFFU) | detail::bits_of(odd) << 16; });
  }

  SHARDOPT_HOST_DEVICE friend V operator+(V a, V b) {
    return make([&](std::size_t k) { return a[k] + b[k]; });
  }
  SHARDOPT_HOST_DEVICE friend V operator-(V a, V b) {
    return make([&](std::size_t k) { return a[k] - b[k]; });
  }
  SHARDOPT_HOST_DEVICE friend V operator*(V a, V b) {
    return make([&](std::size_t k) { return a[k] * b[k]; });
  }
  SHARDOPT_HOST_DEVICE friend V operator/(V a, V b) {
    return make([&](std::size_t k) { return a[k] / b[k]; });
  }
  SHARDOPT_HOST_DEVICE friend V fma(V a, V b, V c) {
    return make([&](std::size_t k) { return fma(a[k], b[k], c[k]); });
  }
  SHARDOPT_HOST_DEVICE friend V sqrt(V a) {
    return make([&](std::size_t k) { return sqrt(a[k]); });
  }
  SHARDOPT_HOST_DEVICE friend V sign(V a) {
    return make([&](std::size_t k) { return sign(a[k]); });
  }
  SHARDOPT_HOST_DEVICE friend V flush_subnormal(V a) {
    return make([&](std::size_t k) { return flush_subnormal(a[k]); });
  }
  SHARDOPT_HOST_DEVICE friend float fold(V a) {
    SHARDOPT_UNROLL
    for (std::size_t half = kWidth / 2; half > 0; half /= 2) {
      for (std::size_t k = 0; k < half; ++k) a.lanes[k] = a[k] + a[k + half];
    }
    return a[0].value;
  }

 private:
  using Pairs = Words<kWidth / 2>;  // of 16-bit elements

  SHARDOPT_HOST_DEVICE ScalarLane operator[](std::size_t k) const { return lanes[k]; }

  template <class LaneAt>
  SHARDOPT_HOST_DEVICE static V make(const LaneAt& lane_at) {
    V result;
    for (std::size_t k = 0; k < kWidth; ++k) result.lanes[k] = lane_at(k);
    return result;
  }

  template <class MakeWord>
  SHARDOPT_HOST_DEVICE void store_pairs(void* to, const MakeWord& make_word) const {
    Pairs pairs;
    for (std::size_t k = 0; k < kWidth / 2; ++k) pairs.words[k] = make_word(lanes[2 * k].value, lanes[2 * k + 1].value);
    store_words<StoreHint>(to, pairs);
  }
};

}  // namespace shardopt::kernels
