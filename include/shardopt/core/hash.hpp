#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

namespace shardopt::detail {

/// Folds `value` into a running hash. Ranks compare such hashes within one job; they are never stored.
inline std::uint64_t extend_hash(std::uint64_t hash, std::uint64_t value) {
  const std::array<std::uint64_t, 2> words{hash, value};
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(words.data()), sizeof words});
}

}  // namespace shardopt::detail
