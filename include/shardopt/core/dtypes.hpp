#pragma once

// Element types by their names in safetensors, such as "F32" and "I64".

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

namespace shardopt::detail {

/// The width of one element, or nothing if safetensors has no such dtype.
inline std::optional<std::size_t> find_dtype_bits(std::string_view dtype) {
  constexpr std::array<std::pair<std::string_view, std::size_t>, 22> kBitCounts{
      {{"F32", 32},    {"BF16", 16},   {"F16", 16},    {"F64", 64},        {"C64", 64},        {"I64", 64},
       {"U64", 64},    {"I32", 32},    {"U32", 32},    {"I16", 16},        {"U16", 16},        {"I8", 8},
       {"U8", 8},      {"BOOL", 8},    {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E5M2", 8},
       {"F8_E8M0", 8}, {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4}}};
  for (const auto& [name, bit_count] : kBitCounts) {
    if (name == dtype) return bit_count;
  }
  return std::nullopt;
}

/// Nothing if the dtype is unknown, or the elements do not fill a whole number of bytes.
inline std::optional<std::size_t> count_bytes(std::string_view dtype, std::size_t element_count) {
  const std::optional<std::size_t> bit_count = find_dtype_bits(dtype);
  if (!bit_count || element_count * *bit_count % 8 != 0) return std::nullopt;
  return element_count * *bit_count / 8;
}

}  // namespace shardopt::detail
