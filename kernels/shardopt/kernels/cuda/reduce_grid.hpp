#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <shardopt/core/sizes.hpp>
#include <shardopt/kernels/cuda/grid.hpp>
#include <shardopt/kernels/cuda/tuning.hpp>
#include <shardopt/kernels/elementwise.hpp>

namespace shardopt::kernels {

/// One block's share of an ExactSum, in shared memory.
class SharedExactSum {
 public:
  /// A block may add this many terms, evenly spread over the values of `key`.
  static constexpr std::size_t kMaxTerms = std::size_t{1} << 21;

  SHARDOPT_HOST_DEVICE void clear_bin(unsigned bin) {
    for (std::size_t copy = 0; copy < kCopies; ++copy) low_[bin][copy] = high_[bin][copy] = 0;
  }

  /// Threads of a warp with different keys do not contend.
  template <class Block>
  SHARDOPT_HOST_DEVICE void add_term(ExactSum::Term term, unsigned key) {
    Block::add_atomically(low_[term.bin][key % kCopies], term.count % (1U << kLowBits));
    Block::add_atomically(high_[term.bin][key % kCopies], term.count >> kLowBits);
  }

  template <class Block>
  SHARDOPT_HOST_DEVICE void publish_bin(unsigned bin, ExactSum& total) const {
    std::uint64_t sum = 0;
    for (std::size_t copy = 0; copy < kCopies; ++copy)
      sum += low_[bin][copy] + (std::uint64_t{high_[bin][copy]} << kLowBits);
    if (sum != 0) Block::add_atomically(total.bins[bin], sum);
  }

 private:
  static constexpr std::size_t kCopies = 8;  // of the bins, since most terms fall into the same one
  static constexpr unsigned kLowBits = 14;   // terms are added in two halves, as only 32-bit atomics are fast here

  std::uint32_t low_[ExactSum::kBins][kCopies], high_[ExactSum::kBins][kCopies];
};

/// In each row a thread has two packs of one granule, half a granule apart. So it does the first level of the granule's
/// tree alone, shuffles do the levels between threads, and `fold` the rest: the CPU's order, and so its bits.
template <Format PieceFormat, class Tuning = ReduceTuning>
struct ReduceGrid {
  using Shared = SharedExactSum;
  using Pack = typename Tuning::Pack;
  static constexpr unsigned kBlockThreads = Tuning::kBlockThreads;
  static constexpr unsigned kGranuleThreads = kGranule / 2 / Pack::kWidth;
  static constexpr std::size_t kRowElements = kBlockThreads * 2 * Pack::kWidth;
  static constexpr std::size_t kTileElements = Tuning::kRows * kRowElements;
  static constexpr std::size_t kMaxBlocks = 4096;  // each ends with atomic adds to the same few words
  static_assert(kBlockThreads >= ExactSum::kBins);
  static_assert(kMaxBlocks * Shared::kMaxTerms * kGranule >= std::size_t{1} << 37, "no GPU holds a larger shard");

  Reduce args;

  [[nodiscard]] bool accepts_formats() const { return args.format == PieceFormat; }
  [[nodiscard]] std::size_t blocks() const {
    const std::size_t tiles = detail::divide_up(args.slices.extent, kTileElements);
    return tiles == 0 ? 0 : detail::divide_up(tiles, detail::divide_up(tiles, kMaxBlocks));
  }

  template <class Block>
  SHARDOPT_HOST_DEVICE void run(const Block& block, Shared& squares) const {
    Reduce reduce = args;
    reduce.format = PieceFormat;
    block.each_thread([&](unsigned bin) {
      if (bin < ExactSum::kBins) squares.clear_bin(bin);
    });
    block.synchronize();

    // A block's tiles follow each other, so that it seldom searches the slices.
    const std::size_t tiles = (args.slices.extent + kTileElements - 1) / kTileElements;
    const std::size_t tiles_per_block = (tiles + block.count() - 1) / block.count();
    const std::size_t first_tile = block.index() * tiles_per_block;
    SliceCursor cursor(args.slices);
    for (std::size_t tile = first_tile; tile < first_tile + tiles_per_block && tile < tiles; ++tile) {
      const std::size_t start = tile * kTileElements;
      if (cursor.seek(start, kTileElements) == kTileElements) {
        reduce_full_tile(block, reduce, start, cursor.slice().counts_in_norm, squares);
        continue;
      }
      SHARDOPT_NO_UNROLL
      for (std::size_t row = 0; row < Tuning::kRows; ++row)
        reduce_partial_row(block, reduce, start + row * kRowElements, cursor, squares);
    }

    block.synchronize();
    block.each_thread([&](unsigned bin) {
      if (bin < ExactSum::kBins) squares.publish_bin<Block>(bin, *args.squares);
    });
  }

 private:
  struct PackOffsets {
    SHARDOPT_HOST_DEVICE static constexpr std::size_t get_offset(std::size_t pack) {
      return pack / 2 * kRowElements + pack % 2 * (kGranule / 2);
    }
  };

  SHARDOPT_HOST_DEVICE static unsigned get_thread_offset(unsigned thread) {
    return static_cast<unsigned>(thread / kGranuleThreads * kGranule + thread % kGranuleThreads * Pack::kWidth);
  }

  // All of the tile belongs to one tensor, so the loads of all rows can be in flight at once.
  template <class Block>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static void reduce_full_tile(const Block& block, const Reduce& reduce,
                                                                    std::size_t start, bool counts_in_norm,
                                                                    Shared& squares) {
    typename Block::template PerThread<Pack> row_squares[Tuning::kRows];
    block.each_thread([&](unsigned thread) {
      Pack sums[2 * Tuning::kRows];
      reduce_at(reduce, start + get_thread_offset(thread), sums, PackOffsets{});
      SHARDOPT_UNROLL
      for (std::size_t row = 0; row < Tuning::kRows; ++row)
        row_squares[row][thread] = add_squares(sums[2 * row], sums[2 * row + 1]);
    });
    SHARDOPT_UNROLL
    for (std::size_t row = 0; row < Tuning::kRows; ++row)
      add_granules(
          block, row_squares[row], [&](unsigned /*thread*/) { return counts_in_norm; }, squares);
  }

  template <class Block>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static void reduce_partial_row(const Block& block, const Reduce& reduce,
                                                                      std::size_t start, const SliceCursor& tile_cursor,
                                                                      Shared& squares) {
    typename Block::template PerThread<Pack> row_squares;
    typename Block::template PerThread<bool> counts_in_norm;
    block.each_thread([&](unsigned thread) {
      constexpr std::size_t kUpper = PackOffsets::get_offset(1);
      SliceCursor cursor = tile_cursor;
      const std::size_t index = start + get_thread_offset(thread);
      const std::size_t count = cursor.seek(index, kUpper + Pack::kWidth);
      counts_in_norm[thread] = count > 0 && cursor.slice().counts_in_norm;
      Pack sums[2]{Pack(0.0F), Pack(0.0F)};
      if (count == kUpper + Pack::kWidth) {
        reduce_at(reduce, index, sums, PackOffsets{});
      } else {
        reduce_tail(reduce, index, count, sums);
      }
      row_squares[thread] = add_squares(sums[0], sums[1]);
    });
    add_granules(
        block, row_squares, [&](unsigned thread) { return counts_in_norm[thread]; }, squares);
  }

  // The elements of a thread's two packs that lie within `count` of `index`, one at a time.
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static void reduce_tail(const Reduce& reduce, std::size_t index,
                                                               std::size_t count, Pack (&sums)[2]) {
    SHARDOPT_NO_UNROLL
    for (unsigned element = 0; element < 2 * Pack::kWidth; ++element) {
      const std::size_t offset = PackOffsets::get_offset(element / Pack::kWidth) + element % Pack::kWidth;
      if (offset >= count) return;
      ScalarLane sum[1];
      reduce_at(reduce, index + offset, sum);
      // A variable index would move the packs from registers to the stack.
      SHARDOPT_UNROLL
      for (unsigned k = 0; k < 2 * Pack::kWidth; ++k) {
        ScalarLane& lane = sums[k / Pack::kWidth].lanes[k % Pack::kWidth];
        lane.value = k == element ? sum[0].value : lane.value;
      }
    }
  }

  // Completes the tree of each granule of a row in its first thread, which adds the result to `squares`.
  template <class Block, class Packs, class CountsInNorm>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static void add_granules(const Block& block, Packs& sums,
                                                                const CountsInNorm& counts_in_norm, Shared& squares) {
    SHARDOPT_UNROLL
    for (unsigned distance = kGranuleThreads / 2; distance > 0; distance /= 2) {
      Packs upper = block.shuffle_down(sums, distance);
      block.each_thread([&](unsigned thread) { sums[thread] = sums[thread] + upper[thread]; });
    }
    block.each_thread([&](unsigned thread) {
      const ExactSum::Term term(fold(sums[thread]));
      if (thread % kGranuleThreads == 0 && (counts_in_norm(thread) || term.bin == ExactSum::kFiniteBins))
        squares.add_term<Block>(term, thread / kGranuleThreads);
    });
  }
};

}  // namespace shardopt::kernels
