#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shardopt::detail {

/// As RFC 3629 defines it: no overlong form, no surrogate and no code point above U+10FFFF.
inline bool is_valid_utf8(std::string_view text) {
  constexpr std::array<std::uint32_t, 5> kMinCodePointByLength{0, 0, 0x80, 0x800, 0x10000};
  for (std::size_t index = 0; index < text.size();) {
    const auto lead_byte = static_cast<std::uint8_t>(text[index++]);
    const auto length = static_cast<std::size_t>(std::countl_one(lead_byte));
    if (length == 0) continue;
    if (length == 1 || length > 4 || length - 1 > text.size() - index) return false;
    std::uint32_t code_point = lead_byte & (0x7FU >> length);
    for (const std::size_t end = index + length - 1; index < end; ++index) {
      const auto byte = static_cast<std::uint8_t>(text[index]);
      if ((byte & 0xC0U) != 0x80U) return false;
      code_point = code_point << 6U | (byte & 0x3FU);
    }
    const bool is_surrogate = code_point >= 0xD800 && code_point <= 0xDFFF;
    if (code_point < kMinCodePointByLength[length] || code_point > 0x10FFFF || is_surrogate) return false;
  }
  return true;
}

}  // namespace shardopt::detail
