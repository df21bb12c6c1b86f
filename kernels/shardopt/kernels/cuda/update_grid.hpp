#pragma once

#include <cstddef>
#include <type_traits>

#include <shardopt/core/sizes.hpp>
#include <shardopt/kernels/cuda/grid.hpp>
#include <shardopt/kernels/cuda/tuning.hpp>
#include <shardopt/kernels/elementwise.hpp>

namespace shardopt::kernels {

/// The formats of a preset as constants. Without branches between them, a thread's loads are all in flight at once.
template <Format Gradient, Format Weight, bool IsCompact>
struct FixedFormats {
  using Tuning = std::conditional_t<IsCompact, CompactUpdateTuning, UpdateTuning>;
  static constexpr Format kMoment = IsCompact ? Format::Bf16 : Format::Fp32;

  static bool accepts(const Update& args) {
    return args.gradient.format == Gradient && args.moments.format == kMoment &&
           (args.masters.lower_halves != nullptr) == IsCompact && !args.writes_idle_weights &&
           (args.weights.data == nullptr || (!IsCompact && args.weights.format == Weight));
  }

  /// Changes no value of accepted arguments, but tells the compiler what they are.
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static Update specialize(Update args) {
    args.gradient.format = Gradient;
    args.moments.format = kMoment;
    args.weights.format = Weight;
    args.writes_idle_weights = false;
    if (IsCompact) args.weights.data = nullptr;
    if (!IsCompact) args.masters.lower_halves = nullptr;
    if (IsCompact && args.masters.lower_halves == nullptr) __builtin_unreachable();
    return args;
  }
};

/// For any other Precision, and for weights that are staged to the host.
struct RunTimeFormats {
  using Tuning = UpdateTuning;

  static bool accepts(const Update& /*args*/) { return true; }
  SHARDOPT_HOST_DEVICE static const Update& specialize(const Update& args) { return args; }
};

template <class Rule, class Formats, class Tuning = typename Formats::Tuning>
struct UpdateGrid {
  using Shared = NothingShared;
  using Pack = typename Tuning::Pack;
  static constexpr unsigned kBlockThreads = Tuning::kBlockThreads;
  static constexpr std::size_t kRowElements = kBlockThreads * Pack::kWidth;
  static constexpr std::size_t kTileElements = Tuning::kRows * kRowElements;

  Update args;

  [[nodiscard]] bool accepts_formats() const { return Formats::accepts(args); }
  [[nodiscard]] std::size_t blocks() const { return detail::divide_up(args.slices.extent, kTileElements); }

  template <class Block>
  SHARDOPT_HOST_DEVICE void run(const Block& block, Shared& /*shared*/) const {
    const Update update = Formats::specialize(args);
    block.each_thread([&](unsigned thread) {
      SliceCursor cursor(update.slices);
      SHARDOPT_NO_UNROLL
      for (std::size_t row = 0; row < Tuning::kRows; ++row) {
        const std::size_t index = block.index() * kTileElements + row * kRowElements + thread * Pack::kWidth;
        const std::size_t count = cursor.seek(index, Pack::kWidth);  // slices start on granules, so one tensor has all
        if (count == 0) continue;
        if (update.tensors[cursor.slice().tensor].active) {
          apply_to_pack(UpdateElements<Rule>(update, cursor.slice()), index, count);
        } else if (update.writes_idle_weights) {
          apply_to_pack(narrow_masters(update), index, count);
        }
      }
    });
  }

 private:
  template <class Operation>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE static void apply_to_pack(const Operation& operation, std::size_t index,
                                                                 std::size_t count) {
    if (count == Pack::kWidth) return operation.template at<Pack>(index);
    SHARDOPT_NO_UNROLL
    for (std::size_t k = 0; k < count; ++k) operation.template at<ScalarLane>(index + k);
  }
};

}  // namespace shardopt::kernels
