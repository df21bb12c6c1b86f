#pragma once

#include <cstddef>

#include <shardopt/core/attributes.hpp>
#include <shardopt/kernels/lanes/lane.hpp>

namespace shardopt::kernels {

/// Two vector lanes, one with the even elements and one with the odd. Two bf16 neighbours share a word in memory, so a
/// shift or a mask moves them in and out, where a plain lane shuffles. Other formats pay with a shuffle instead.
template <Lane Half>
struct PairLane {
  using V = PairLane;
  using Word = typename Half::Word;
  static constexpr std::size_t kWidth = 2 * Half::kWidth;

  Half even, odd;

  PairLane() = default;
  SHARDOPT_INLINE explicit PairLane(float scalar) : even(scalar), odd(scalar) {}
  SHARDOPT_INLINE PairLane(const Half& evens, const Half& odds) : even(evens), odd(odds) {}

  /// Which element the lane's `place`th float is.
  static constexpr std::size_t element_at(std::size_t place) { return place % Half::kWidth * 2 + place / Half::kWidth; }

  template <Element T>
  SHARDOPT_INLINE static V load(const T* from) {
    const auto in_order = __builtin_bit_cast(Words, V(Half::load(from), Half::load(from + Half::kWidth)));
    return {every_other<0>(in_order), every_other<1>(in_order)};
  }
  SHARDOPT_INLINE static V load(const BFloat16* from) {
    const Words pairs = load_pairs(from);
    return __builtin_bit_cast(V, Words{pairs.even << 16, pairs.odd & kUpper});
  }
  SHARDOPT_INLINE static V load_lower(const BFloat16* from) {
    const Words pairs = load_pairs(from);
    return __builtin_bit_cast(V, Words{pairs.even & ~kUpper, pairs.odd >> 16});
  }

  /// Slow, but compact state is stored only by halves.
  template <Element T>
  SHARDOPT_INLINE void store(T* to) const {
    float places[kWidth], in_order[kWidth];
    even.store(places);
    odd.store(places + Half::kWidth);
    for (std::size_t place = 0; place < kWidth; ++place) in_order[element_at(place)] = places[place];
    Half::load(in_order).store(to);
    Half::load(in_order + Half::kWidth).store(to + Half::kWidth);
  }
  SHARDOPT_INLINE void store_upper(BFloat16* to) const {
    const auto words = __builtin_bit_cast(Words, *this);
    const Word pairs = words.even >> 16 | (words.odd & kUpper);
    __builtin_memcpy(static_cast<void*>(to), &pairs, sizeof pairs);
  }
  SHARDOPT_INLINE void store_lower(BFloat16* to) const {
    const auto words = __builtin_bit_cast(Words, *this);
    const Word pairs = (words.even & ~kUpper) | words.odd << 16;
    __builtin_memcpy(static_cast<void*>(to), &pairs, sizeof pairs);
  }

  SHARDOPT_INLINE friend V operator+(const V& a, const V& b) { return {a.even + b.even, a.odd + b.odd}; }
  SHARDOPT_INLINE friend V operator-(const V& a, const V& b) { return {a.even - b.even, a.odd - b.odd}; }
  SHARDOPT_INLINE friend V operator*(const V& a, const V& b) { return {a.even * b.even, a.odd * b.odd}; }
  SHARDOPT_INLINE friend V operator/(const V& a, const V& b) { return {a.even / b.even, a.odd / b.odd}; }
  SHARDOPT_INLINE friend V fma(const V& a, const V& b, const V& c) {
    return {fma(a.even, b.even, c.even), fma(a.odd, b.odd, c.odd)};
  }
  SHARDOPT_INLINE friend V sqrt(const V& a) { return {sqrt(a.even), sqrt(a.odd)}; }
  SHARDOPT_INLINE friend V sign(const V& a) { return {sign(a.even), sign(a.odd)}; }
  SHARDOPT_INLINE friend V flush_subnormal(const V& a) { return {flush_subnormal(a.even), flush_subnormal(a.odd)}; }
  SHARDOPT_INLINE friend float fold(const V& a) { return fold(a.even) + fold(a.odd); }

 private:
  static constexpr unsigned kUpper = 0xFFFF'0000;

  struct Words {
    Word even, odd;
  };

  SHARDOPT_INLINE static Words load_pairs(const BFloat16* from) {
    Word pairs;
    __builtin_memcpy(&pairs, from, sizeof pairs);
    return {pairs, pairs};
  }

  // Every other float of two lanes, from the `K`th on. nvcc cannot expand a pack in this builtin.
  template <int K>
  SHARDOPT_INLINE static Half every_other(const Words& words) {
    const Word &a = words.even, &b = words.odd;
    if constexpr (Half::kWidth == 4) {
      return __builtin_bit_cast(Half, __builtin_shufflevector(a, b, K, K + 2, K + 4, K + 6));
    } else if constexpr (Half::kWidth == 8) {
      return __builtin_bit_cast(Half,
                                __builtin_shufflevector(a, b, K, K + 2, K + 4, K + 6, K + 8, K + 10, K + 12, K + 14));
    } else {
      return __builtin_bit_cast(
          Half, __builtin_shufflevector(a, b, K, K + 2, K + 4, K + 6, K + 8, K + 10, K + 12, K + 14, K + 16, K + 18,
                                        K + 20, K + 22, K + 24, K + 26, K + 28, K + 30));
    }
  }
};

}  // namespace shardopt::kernels
