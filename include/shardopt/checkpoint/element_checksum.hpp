#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include <shardopt/core/formats.hpp>

namespace shardopt::detail {

template <class Bits>
std::uint64_t sum_weighted_bits(std::uint64_t seed, std::size_t first, std::span<const std::byte> bytes) {
  constexpr std::uint64_t kIncrement = 0x9E37'79B9'7F4A'7C15;  // 2^64 over the golden ratio
  std::uint64_t sum = 0, key = seed + first * kIncrement;
  for (std::size_t index = 0; index < bytes.size() / sizeof(Bits); ++index, key += kIncrement) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + index * sizeof bits, sizeof bits);
    // The multiplier is odd, so a change of one element always changes the sum.
    sum += (std::uint64_t{bits} + 1) * ((key ^ key >> 32U) | 1U);
  }
  return sum;
}

/// A checksum of a tensor's elements from index `first` on. Unlike a hash, it is additive: the sum over the pieces of a
/// tensor does not depend on how threads, files and ranks divide it. It is compared within one job, and never stored.
inline std::uint64_t compute_element_checksum(std::uint64_t seed, std::size_t first, ConstElements values) {
  const std::span bytes(values.data, values.bytes());
  return values.format == Format::Fp32 ? sum_weighted_bits<std::uint32_t>(seed, first, bytes)
                                       : sum_weighted_bits<std::uint16_t>(seed, first, bytes);
}

}  // namespace shardopt::detail
