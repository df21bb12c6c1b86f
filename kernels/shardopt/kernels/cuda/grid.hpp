#pragma once

// The shape of every CUDA kernel. A grid is a struct that says what one block does, in phases:
//
//   typename Block::template PerThread<float> values;                 // a register of each thread
//   block.each_thread([&](unsigned thread) { values[thread] = ...; });
//   const auto others = block.shuffle_down(values, 1);                // those of thread + 1, within the warp
//   block.synchronize();                                              // before threads read each other's shared memory
//
// It names no CUDA built-in, so the same index logic runs on the host, with a loop for each phase.

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <shardopt/core/attributes.hpp>
#include <shardopt/kernels/arguments.hpp>

namespace shardopt::kernels {

struct NothingShared {};

template <class K>
concept GridKernel = std::is_trivially_copyable_v<K> && requires(const K kernel) {
  typename K::Shared;
  { K::kBlockThreads } -> std::convertible_to<unsigned>;
  { kernel.blocks() } -> std::same_as<std::size_t>;
};

/// Loads a GridKernel, and enqueues it on a stream. launch.cuh defines it, so that all other code is plain C++.
template <class Kernel>
struct GridLauncher;

/// A position among the slices of a shard. It only moves forward.
class SliceCursor {
 public:
  SHARDOPT_HOST_DEVICE explicit SliceCursor(const Slices& slices) : slices_(slices) {}

  /// Moves to `index`, and returns how many of the `count` elements from there on belong to the tensor at `index`.
  SHARDOPT_HOST_DEVICE std::size_t seek(std::size_t index, std::size_t count) {
    if (index >= slices_.extent) return 0;
    if (end_of(position_) <= index) {
      for (std::size_t last = slices_.count - 1; position_ < last;) {
        const std::size_t middle = (position_ + last) / 2;
        if (end_of(middle) <= index) {
          position_ = middle + 1;
        } else {
          last = middle;
        }
      }
    }
    if (index < slices_.data[position_].offset) return 0;
    const std::size_t left = (end_of(position_) < slices_.extent ? end_of(position_) : slices_.extent) - index;
    return left < count ? left : count;
  }

  [[nodiscard]] SHARDOPT_HOST_DEVICE const Slice& slice() const { return slices_.data[position_]; }

 private:
  [[nodiscard]] SHARDOPT_HOST_DEVICE std::size_t end_of(std::size_t position) const {
    return slices_.data[position].offset + slices_.data[position].count;
  }

  Slices slices_;
  std::size_t position_ = 0;
};

}  // namespace shardopt::kernels
