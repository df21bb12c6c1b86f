#pragma once

// The CPU kernels, each over the elements [begin, end) of a launch, on the calling thread.

#include <algorithm>
#include <array>
#include <cstddef>

#include <shardopt/core/sizes.hpp>
#include <shardopt/kernels/arguments.hpp>
#include <shardopt/kernels/cpu/dispatch.hpp>
#include <shardopt/kernels/elementwise.hpp>
#include <shardopt/kernels/lanes/pair.hpp>

namespace shardopt::kernels {

/// Updates whole pairs of lanes from `index` on, if the state is all in halves of words, and returns where it stopped.
/// It prefetches, as so much arithmetic lies between its loads that the processor does not look far enough ahead.
template <Lane V, class Rule>
SHARDOPT_INLINE std::size_t update_in_pairs(const UpdateElements<Rule>& update, std::size_t index, std::size_t end) {
  constexpr std::size_t kAhead = 256;
  const Update& args = update.args;
  if (args.masters.lower_halves == nullptr || args.moments.format == Format::Fp32) return index;
  const auto* const moments = reinterpret_cast<const BFloat16*>(args.moments.data);
  for (; index + PairLane<V>::kWidth <= end; index += PairLane<V>::kWidth) {
    const std::size_t ahead = std::min(index + kAhead, end);
    __builtin_prefetch(args.gradient.data + ahead * size_of(args.gradient.format));
    __builtin_prefetch(args.masters.data + ahead * sizeof(BFloat16));
    __builtin_prefetch(args.masters.lower_halves + ahead);
    SHARDOPT_UNROLL
    for (std::size_t k = 0; k != Rule::kMoments; ++k) __builtin_prefetch(moments + k * args.moments.stride + ahead);
    update.template at<PairLane<V>>(index);
  }
  return index;
}

template <class Operation>
struct ElementwiseLoop {
  Operation operation;
  std::size_t begin, end;

  template <Lane V>
  SHARDOPT_INLINE void run() const {
    const Operation local = operation;
    const std::size_t last = end;
    std::size_t index = begin;
    if constexpr (V::kWidth > 1 && requires { local.rule; }) index = update_in_pairs<V>(local, index, last);
    for (; index + V::kWidth <= last; index += V::kWidth) local.template at<V>(index);
    for (; index < last; ++index) local.template at<ScalarLane>(index);
  }
};

template <class Operation>
void apply_to_range(Isa isa, const Operation& operation, std::size_t begin, std::size_t end) {
  run_on(isa, ElementwiseLoop<Operation>{operation, begin, end});
}

struct ReduceLoop {
  Reduce args;
  std::size_t begin, end;  // `begin` is on a granule of the tensor

  template <Lane V>
  SHARDOPT_INLINE void run() const {
    constexpr std::size_t kLanes = kGranule / V::kWidth;
    const Reduce local = args;
    const std::size_t last = end;
    V granule[kLanes];
    std::size_t index = begin;
    for (; index + kGranule <= last; index += kGranule) {
      reduce_at(local, index, granule);
      local.squares->add(sum_of_squares(granule));
    }
    if (index == last) return;

    std::array<float, kGranule> tail{};
    for (std::size_t k = 0; index + k < last; ++k) {
      ScalarLane element[1];
      reduce_at(local, index + k, element);
      tail[k] = element[0].value;
    }
    for (std::size_t k = 0; k < kLanes; ++k) granule[k] = V::load(&tail[k * V::kWidth]);
    local.squares->add(sum_of_squares(granule));
  }
};

/// Calls `visit(slice, low, high)` for the part of each slice that lies in [begin, end).
template <class Visitor>
void for_each_slice(const Slices& slices, std::size_t begin, std::size_t end, const Visitor& visit) {
  const Slice* const last = slices.data + slices.count;
  const Slice* slice = std::partition_point(
      slices.data, last, [&](const Slice& candidate) { return candidate.offset + candidate.count <= begin; });
  for (; slice != last && slice->offset < end; ++slice) {
    visit(*slice, std::max(begin, slice->offset), std::min(end, slice->offset + slice->count));
  }
}

inline void reduce_range(Isa isa, const Reduce& args, std::size_t begin, std::size_t end) {
  for_each_slice(args.slices, begin, end, [&](const Slice& slice, std::size_t low, std::size_t high) {
    if (slice.counts_in_norm) return run_on(isa, ReduceLoop{args, low, high});
    ExactSum uncounted{};
    Reduce aside = args;
    aside.squares = &uncounted;
    run_on(isa, ReduceLoop{aside, low, high});
    args.squares->bins[ExactSum::kFiniteBins] += uncounted.bins[ExactSum::kFiniteBins];
  });
}

template <class Rule>
void update_range(Isa isa, const Update& args, std::size_t begin, std::size_t end) {
  for_each_slice(args.slices, begin, end, [&](const Slice& slice, std::size_t low, std::size_t high) {
    if (args.tensors[slice.tensor].active) return apply_to_range(isa, UpdateElements<Rule>(args, slice), low, high);
    if (args.writes_idle_weights) apply_to_range(isa, narrow_masters(args), low, high);
  });
}

inline void convert_range(Isa isa, const Convert& args, std::size_t begin, std::size_t end) {
  apply_to_range(isa, ConvertElements{args}, begin, end);
}

}  // namespace shardopt::kernels
