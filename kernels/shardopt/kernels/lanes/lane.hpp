#pragma once

#include <concepts>
#include <cstddef>

#include <shardopt/core/formats.hpp>

namespace shardopt::kernels {

/// `kWidth` floats that are worked on as one. Every lane gives the same bits for each element, provided that each
/// product that feeds a sum is written as an `fma`, which leaves the compiler no choice.
template <class V>
concept Lane = requires(const V v, float* floats, BFloat16* bf16s, Float16* fp16s) {
  { V::kWidth } -> std::convertible_to<std::size_t>;
  V(1.0F);
  { v + v - v* v / v } -> std::same_as<V>;
  { fma(v, v, v) } -> std::same_as<V>;
  { sqrt(v) } -> std::same_as<V>;
  { sign(v) } -> std::same_as<V>;  // -1, 0 or 1
  // Subnormals become +0. State that decays would otherwise sit in them, where processors are slow.
  { flush_subnormal(v) } -> std::same_as<V>;
  // Adds the upper half onto the lower half until one float is left.
  { fold(v) } -> std::same_as<float>;
  V::load(floats), V::load(bf16s), V::load(fp16s);
  v.store(floats), v.store(bf16s), v.store(fp16s);
  v.store_upper(bf16s), v.store_lower(bf16s), V::load_lower(bf16s);  // half of the bits of each float, as they are
  typename V::Word;  // the lane is an array of these: a 32-bit unsigned integer, or a vector of them
};

}  // namespace shardopt::kernels
