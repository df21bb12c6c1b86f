#pragma once

// The GPU's vector accesses and conversions. On the host each does the same in plain C++, so that tests can run a grid.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>

namespace shardopt::kernels {

enum class CacheHint : std::uint8_t {
  None,
  Streaming,  ///< the line is evicted first, as it is used only once
};

inline constexpr std::size_t kMaxAccessBytes = 16;

template <std::size_t Count>
struct __attribute__((aligned(4 * Count < kMaxAccessBytes ? 4 * Count : kMaxAccessBytes), may_alias)) Words {
  std::uint32_t words[Count];
};

#if defined(__CUDA_ARCH__)
/// The built-in vectors that cover `Count` words.
template <std::size_t Count>
struct Vectors {
  using Vector = std::conditional_t<Count == 2, uint2, uint4>;
  static constexpr std::size_t kCount = sizeof(Words<Count>) / sizeof(Vector);
  Vector vectors[kCount];
};
#endif

template <std::size_t Count, CacheHint Hint>
SHARDOPT_HOST_DEVICE Words<Count> load_words(const void* from) {
#if defined(__CUDA_ARCH__)
  __builtin_assume(__isGlobal(from));  // which the compiler cannot see of an address from a table
  Vectors<Count> result;
  const auto* source = static_cast<const typename Vectors<Count>::Vector*>(from);
  for (std::size_t k = 0; k < result.kCount; ++k)
    result.vectors[k] = Hint == CacheHint::Streaming ? __ldcs(source + k) : source[k];
  return __builtin_bit_cast(Words<Count>, result);
#else
  return *static_cast<const Words<Count>*>(from);
#endif
}

template <CacheHint Hint, std::size_t Count>
SHARDOPT_HOST_DEVICE void store_words(void* to, const Words<Count>& values) {
#if defined(__CUDA_ARCH__)
  const auto source = __builtin_bit_cast(Vectors<Count>, values);
  auto* destination = static_cast<typename Vectors<Count>::Vector*>(to);
  for (std::size_t k = 0; k < source.kCount; ++k) {
    if constexpr (Hint == CacheHint::Streaming)
      __stcs(destination + k, source.vectors[k]);
    else
      destination[k] = source.vectors[k];
  }
#else
  *static_cast<Words<Count>*>(to) = values;
#endif
}

// The conversion instructions give the bits of BFloat16 and Float16, except for the sign and payload of a NaN.

/// Two 16-bit elements in the order of memory, rounded to nearest even.
template <Element T>
SHARDOPT_HOST_DEVICE std::uint32_t narrow_pair(float even, float odd) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  std::uint32_t pair;
  if constexpr (std::same_as<T, BFloat16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(odd), "f"(even));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(odd), "f"(even));
  return pair;
#else
  return T(even).bits | std::uint32_t{T(odd).bits} << 16;
#endif
}

template <Element T>
SHARDOPT_HOST_DEVICE float widen_half(std::uint32_t pair, bool is_odd) {
  if constexpr (std::same_as<T, BFloat16>) {
    return detail::float_from(is_odd ? pair & 0xFFFF'0000U : pair << 16);
  } else {
    const auto half = static_cast<std::uint16_t>(is_odd ? pair >> 16 : pair);
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
#else
    return __builtin_bit_cast(Float16, half);
#endif
  }
}

}  // namespace shardopt::kernels
