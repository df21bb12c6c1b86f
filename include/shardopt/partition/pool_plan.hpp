#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include <shardopt/partition/layout.hpp>

namespace shardopt::detail {

/// The buffers through which blocks take turns.
///
/// Blocks of one kind and of similar size form a class with slots of its own. So any `depth` units fit at once
/// whatever came before, and a large embedding does not set the size of every slot.
struct PoolPlan {
  struct SizeClass {
    std::size_t slot_bytes = 0;
    std::size_t slots = 0;
  };

  std::vector<SizeClass> classes;
  std::vector<std::size_t> class_of;  ///< by block; meaningless for a block that needs no bytes
  std::size_t bytes = 0;

  PoolPlan(const Layout& layout, std::span<const std::size_t> block_bytes, std::size_t depth)
      : class_of(block_bytes.size()) {
    std::vector<std::size_t> left(block_bytes.size());
    std::iota(left.begin(), left.end(), std::size_t{0});
    std::erase_if(left, [&](std::size_t block) { return block_bytes[block] == 0; });
    while (!left.empty()) {
      const std::size_t largest = *std::max_element(
          left.begin(), left.end(), [&](std::size_t a, std::size_t b) { return block_bytes[a] < block_bytes[b]; });
      const auto others = std::partition(left.begin(), left.end(), [&](std::size_t block) {
        return layout.blocks()[block].kind != layout.blocks()[largest].kind ||
               2 * block_bytes[block] <= block_bytes[largest];
      });
      const std::span<const std::size_t> members(others, left.end());
      if (members.size() > depth) {
        add_class(members, {.slot_bytes = block_bytes[largest], .slots = depth});
      } else {
        for (const std::size_t& block : members) add_class({&block, 1}, {.slot_bytes = block_bytes[block], .slots = 1});
      }
      left.erase(others, left.end());
    }
  }

 private:
  void add_class(std::span<const std::size_t> members, SizeClass size_class) {
    for (const std::size_t block : members) class_of[block] = classes.size();
    classes.push_back(size_class);
    bytes += size_class.slot_bytes * size_class.slots;
  }
};

}  // namespace shardopt::detail
