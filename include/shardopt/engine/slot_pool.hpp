#pragma once

#include <cstddef>
#include <list>
#include <string_view>
#include <vector>

#include <shardopt/engine/channel.hpp>
#include <shardopt/partition/pool_plan.hpp>

namespace shardopt::detail {

/// Room for one block. A slot goes back to its pool as soon as its last use is enqueued, so whoever takes it next
/// waits for the fence, not for the host.
struct Slot {
  Slot(Backend& backend, std::byte* memory, std::size_t of_class)
      : data(memory), size_class(of_class), fence(backend) {}

  std::byte* data;
  std::size_t size_class;
  Fence fence;
};

/// The buffers of a PoolPlan, and any that were needed beyond it.
class SlotPool {
 public:
  SlotPool(Channel& channel, const PoolPlan& plan, std::size_t max_extra_bytes, Placing placing,
           std::string_view purpose)
      : channel_(channel),
        plan_(plan),
        max_extra_bytes_(max_extra_bytes),
        planned_(channel.backend(), plan.bytes, placing, purpose),
        free_(plan.classes.size()) {
    std::size_t offset = 0;
    for (std::size_t size_class = 0; size_class < plan.classes.size(); ++size_class) {
      for (std::size_t slot = 0; slot < plan.classes[size_class].slots; ++slot) {
        add_slot(planned_.at(offset), size_class);
        offset += plan.classes[size_class].slot_bytes;
      }
    }
  }

  [[nodiscard]] std::size_t class_of(std::size_t block) const { return plan_.class_of[block]; }
  [[nodiscard]] std::size_t free_slots(std::size_t block) const { return free_[class_of(block)].size(); }
  [[nodiscard]] std::size_t slot_bytes(std::size_t block) const { return plan_.classes[class_of(block)].slot_bytes; }

  /// Adds a slot that fits `block`. `reason` tells the user, should that fail, why it was needed.
  void grow(std::size_t block, Words reason) {
    Statistics& statistics = channel_.statistics();
    const std::size_t bytes = slot_bytes(block);
    if (bytes > max_extra_bytes_ - statistics.extra_bytes) {
      throw MemoryError({join(reason), ", which takes an extra buffer of ", bytes,
                         " bytes, past buffers.max_extra_bytes (", max_extra_bytes_, ")"});
    }
    add_slot(extras_.emplace_back(channel_.backend(), bytes, Placing::Device, "an extra buffer").at(), class_of(block));
    ++statistics.extra_buffers;
    statistics.extra_bytes += bytes;
  }

  /// The slot that has been free the longest, and so is the least likely to make anyone wait. One must be free.
  Slot& take(std::size_t block) {
    std::vector<Slot*>& free = free_[class_of(block)];
    Slot& slot = *free.front();
    free.erase(free.begin());
    return slot;
  }

  void give_back(Slot& slot) { free_[slot.size_class].push_back(&slot); }

  /// No slot is used again before the work so far on `stream`.
  void reserve_all_for(Stream stream) const {
    for (const Slot& slot : slots_) slot.fence.extend_to(stream);
  }

 private:
  void add_slot(std::byte* memory, std::size_t size_class) {
    give_back(slots_.emplace_back(channel_.backend(), memory, size_class));
  }

  Channel& channel_;
  const PoolPlan& plan_;
  std::size_t max_extra_bytes_;
  Buffer planned_;
  std::list<Buffer> extras_;
  std::list<Slot> slots_;
  std::vector<std::vector<Slot*>> free_;  // by class
};

}  // namespace shardopt::detail
