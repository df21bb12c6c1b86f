#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <shardopt/core/sizes.hpp>

namespace shardopt::detail {

/// What direct I/O asks of addresses, offsets and lengths.
inline constexpr std::size_t kFileAlignment = 4096;

/// One allocation, cut into aligned parts.
struct Arena {
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;

  explicit Arena(const std::vector<std::size_t>& part_bytes, std::size_t alignment = kAlignment) {
    for (const std::size_t part : part_bytes) {
      offsets.push_back(bytes);
      bytes += round_up(part, alignment);
    }
  }

  [[nodiscard]] std::size_t part_bytes(std::size_t part) const {
    return (part + 1 < offsets.size() ? offsets[part + 1] : bytes) - offsets[part];
  }
};

enum class Place : std::uint8_t { Device, Host, File };

/// Where one kind of state lives, and the slots through which its buckets reach a processor that cannot work on them
/// there. A host home's slots are on the device, and the others' on the host.
struct HomePlan {
  Place place;
  Arena parts;
  std::size_t slot_bytes = 0;
  std::size_t slots = 0;

  /// `relayed` has the bytes that pass through a slot, for each bucket.
  HomePlan(Place where, const std::vector<std::size_t>& part_bytes, const std::vector<std::size_t>& relayed,
           std::size_t max_slots)
      : place(where), parts(part_bytes, alignment()) {
    for (const std::size_t bytes : relayed) {
      slot_bytes = std::max(slot_bytes, round_up(bytes, alignment()));
      if (bytes > 0 && slots < max_slots) ++slots;
    }
  }

  [[nodiscard]] std::size_t alignment() const { return place == Place::File ? kFileAlignment : kAlignment; }

  /// With room to align the first slot, since allocators promise only kAlignment.
  [[nodiscard]] std::size_t all_slots_bytes() const {
    return slots == 0 ? 0 : slots * slot_bytes + alignment() - kAlignment;
  }
};

}  // namespace shardopt::detail
