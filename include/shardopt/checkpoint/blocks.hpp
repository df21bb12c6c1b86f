#pragma once

// A checkpoint's data is read, written and checksummed in blocks.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#ifndef XXH_INLINE_ALL
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include <shardopt/checkpoint/untrusted.hpp>
#include <shardopt/device/host_memory.hpp>
#include <shardopt/partition/home_plan.hpp>

namespace shardopt::detail {

inline constexpr std::size_t kBlockBytes = std::size_t{1} << 20;
inline constexpr std::size_t kChecksumLetters = 16;

inline std::string letters_of(XXH64_hash_t hash) {
  std::array<char, kChecksumLetters> letters{};
  const char* end = std::to_chars(letters.data(), letters.data() + letters.size(), hash, 16).ptr;
  const std::string digits(static_cast<const char*>(letters.data()), end);
  return std::string(kChecksumLetters - digits.size(), '0') + digits;
}

inline std::string checksum_of(std::string_view bytes) { return letters_of(XXH3_64bits(bytes.data(), bytes.size())); }

/// The checksum of each block of the bytes that it is given, end to end.
class BlockChecksums {
 public:
  void add(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (filled_ == 0) XXH3_64bits_reset(&state_);
      const std::size_t count = std::min(bytes.size(), kBlockBytes - filled_);
      XXH3_64bits_update(&state_, bytes.data(), count);
      bytes = bytes.subspan(count);
      if ((filled_ += count) == kBlockBytes) end_block();
    }
  }

  /// Starts afresh.
  std::string take() {
    if (filled_ > 0) end_block();
    return std::exchange(text_, {});
  }

 private:
  void end_block() {
    text_ += letters_of(XXH3_64bits_digest(&state_));
    filled_ = 0;
  }

  XXH3_state_t state_{};
  std::string text_;
  std::size_t filled_ = 0;
};

struct ByteRange {
  std::size_t begin, end;
};

/// Room for some blocks, aligned for direct I/O. It is not cleared, so that a small file touches little of it.
class BlockMemory {
 public:
  explicit BlockMemory(std::size_t blocks) : bytes_(std::max<std::size_t>(blocks, 2) * kBlockBytes) {}
  BlockMemory(const BlockMemory&) = delete;
  BlockMemory& operator=(const BlockMemory&) = delete;
  ~BlockMemory() { HugePageResource().deallocate(data_, bytes_); }

  [[nodiscard]] std::byte* block(std::size_t index) const { return data_ + index * kBlockBytes; }

 private:
  std::size_t bytes_;  // at least a huge page, which brings the alignment
  std::byte* data_ = static_cast<std::byte*>(HugePageResource().allocate(bytes_));
};

}  // namespace shardopt::detail
