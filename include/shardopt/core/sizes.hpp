#pragma once

#include <cstddef>

namespace shardopt {

static_assert(sizeof(std::size_t) == 8, "shardopt: sizes are 64 bits wide; build for a 64-bit target");

/// Tensors and shards start on multiples of this many elements, and the norm is summed in runs of this many.
inline constexpr std::size_t kGranule = 32;

/// The alignment in bytes of every tensor, shard and buffer.
inline constexpr std::size_t kAlignment = 64;

namespace detail {

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace detail
}  // namespace shardopt
