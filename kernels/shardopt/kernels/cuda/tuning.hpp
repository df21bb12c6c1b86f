#pragma once

// The launch shapes of the kernels. No result depends on them; `tools/run gpu sweep` times the alternatives.
// These values come from counting bytes in flight, and have not been measured on a GPU.

#include <cstddef>

#include <shardopt/kernels/lanes/pack.hpp>

namespace shardopt::kernels {

template <unsigned BlockThreads, std::size_t PackWidth, std::size_t Rows, CacheHint LoadHint = CacheHint::None,
          CacheHint StoreHint = CacheHint::None>
struct GridTuning {
  using Pack = PackLane<PackWidth, LoadHint, StoreHint>;

  static constexpr unsigned kBlockThreads = BlockThreads;
  static constexpr std::size_t kRows = Rows;  ///< a row is what the threads of a block process at once
  static constexpr CacheHint kLoadHint = LoadHint;
  static constexpr CacheHint kStoreHint = StoreHint;
};

using UpdateTuning = GridTuning<256, 4, 2>;
using CompactUpdateTuning = GridTuning<256, 8, 2>;
using ReduceTuning = GridTuning<256, 4, 2>;
using ConvertTuning = GridTuning<256, 8, 1>;

/// Leaves a thread 64 registers. With no such bound, ptxas spills to fit more blocks.
inline constexpr unsigned kResidentThreads = 1024;

}  // namespace shardopt::kernels
