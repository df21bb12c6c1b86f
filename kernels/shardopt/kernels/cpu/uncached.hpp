#pragma once

// Keeping bytes out of the cache. None of it changes a result.

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <shardopt/core/attributes.hpp>

namespace shardopt::kernels {

inline constexpr std::size_t kCacheLine = 64;

/// A memcpy to memory that this core will not read soon. It writes past the cache, which saves reading the old bytes:
/// a third of the traffic. The C library does so only for copies that are larger than a shard. Arm's cores notice such
/// writes by themselves.
inline void streaming_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#if defined(__x86_64__)
  constexpr std::size_t kWorthTheFence = 16384;
  if (bytes >= kWorthTheFence) {
    done = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
    std::memcpy(to, from, done);
    for (; done + kCacheLine <= bytes; done += kCacheLine) {
      auto* const line = reinterpret_cast<__m128i*>(to + done);
      const auto* const source = reinterpret_cast<const __m128i*>(from + done);
      SHARDOPT_UNROLL
      for (std::size_t k = 0; k < kCacheLine / sizeof *line; ++k)
        _mm_stream_si128(line + k, _mm_loadu_si128(source + k));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

/// Drops lines from all caches. It needs `CpuFeatures::clflushopt`.
#if defined(__x86_64__)
__attribute__((target("clflushopt"))) inline void evict(std::byte* lines, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kCacheLine) _mm_clflushopt(lines + at);
}
#else
inline void evict(std::byte* /*lines*/, std::size_t /*bytes*/) {}
#endif

}  // namespace shardopt::kernels
