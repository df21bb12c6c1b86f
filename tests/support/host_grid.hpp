#pragma once

#include <array>
#include <cstring>

#include <shardopt/kernels/cuda/grid.hpp>

namespace testing {

/// One block of a CUDA kernel, on the host.
template <unsigned Threads>
struct HostBlock {
  template <class T>
  using PerThread = std::array<T, Threads>;

  std::size_t block, blocks;

  [[nodiscard]] std::size_t index() const { return block; }
  [[nodiscard]] std::size_t count() const { return blocks; }

  // Neither up nor down, so that a phase that relies on its neighbour's writes goes wrong.
  template <class Phase>
  static void each_thread(const Phase& phase) {
    for (unsigned step = 0; step < Threads; ++step) phase((step * 101 + 7) % Threads);
  }
  static void synchronize() {}  // each phase has run to its end; only compute-sanitizer finds a missing barrier

  /// As in CUDA, a thread whose source lies past its warp keeps its own value.
  template <class T>
  static PerThread<T> shuffle_down(const PerThread<T>& values, unsigned distance) {
    constexpr unsigned kWarp = 32;
    PerThread<T> result;
    for (unsigned thread = 0; thread < Threads; ++thread)
      result[thread] = values[thread % kWarp + distance < kWarp ? thread + distance : thread];
    return result;
  }

  template <class Word>
  static void add_atomically(Word& sum, Word term) {
    sum += term;
  }
};

template <shardopt::kernels::GridKernel Kernel>
void run_block_on_host(const Kernel& kernel, std::size_t block, std::size_t blocks) {
  typename Kernel::Shared shared;
  std::memset(static_cast<void*>(&shared), 0xFF, sizeof shared);
  kernel.run(HostBlock<Kernel::kBlockThreads>{block, blocks}, shared);
}

template <class Kernel>
void run_grid_on_host(const Kernel& kernel, std::size_t blocks) {
  for (std::size_t block = blocks; block-- > 0;) run_block_on_host(kernel, block, blocks);
}

}  // namespace testing
