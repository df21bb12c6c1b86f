#pragma once

#include <cstddef>
#include <cstdint>

#include <shardopt/core/sizes.hpp>
#include <shardopt/kernels/cuda/grid.hpp>
#include <shardopt/kernels/cuda/tuning.hpp>
#include <shardopt/kernels/elementwise.hpp>

namespace shardopt::kernels {

struct ConvertGrid {
  using Shared = NothingShared;
  using Pack = ConvertTuning::Pack;
  static constexpr unsigned kBlockThreads = ConvertTuning::kBlockThreads;
  static constexpr std::size_t kRowElements = kBlockThreads * Pack::kWidth;
  static_assert(ConvertTuning::kRows == 1);

  Convert args;

  [[nodiscard]] std::size_t blocks() const { return detail::divide_up(args.to.count, kRowElements); }

  template <class Block>
  SHARDOPT_HOST_DEVICE void run(const Block& block, Shared& /*shared*/) const {
    const ConvertElements operation{args};
    const std::size_t begin = block.index() * kRowElements;
    const std::size_t end = begin + kRowElements < args.to.count ? begin + kRowElements : args.to.count;
    // A pushed gradient lies wherever the user has it.
    const auto addresses =
        reinterpret_cast<std::uintptr_t>(args.to.data) | reinterpret_cast<std::uintptr_t>(args.from.data);
    block.each_thread([&](unsigned thread) {
      if (addresses % kMaxAccessBytes == 0 && end - begin == kRowElements) {
        return operation.at<Pack>(begin + thread * Pack::kWidth);
      }
      SHARDOPT_NO_UNROLL
      for (std::size_t index = begin + thread; index < end; index += kBlockThreads) operation.at<ScalarLane>(index);
    });
  }
};

}  // namespace shardopt::kernels
