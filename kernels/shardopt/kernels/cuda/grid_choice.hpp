#pragma once

// Which grid runs which arguments.

#include <shardopt/kernels/cuda/convert_grid.hpp>
#include <shardopt/kernels/cuda/reduce_grid.hpp>
#include <shardopt/kernels/cuda/update_grid.hpp>
#include <shardopt/kernels/cuda/verdict_grids.hpp>

namespace shardopt::kernels {

/// Grids for the same arguments. The last one takes whatever the others do not accept.
template <class First, class... Others>
struct GridChoice {
  /// Returns `visit(grid)` for the first grid that accepts the formats of `args`.
  template <class Arguments, class Visitor>
  static auto visit_chosen(const Arguments& args, const Visitor& visit) {
    const First grid{args};
    if constexpr (sizeof...(Others) > 0) {
      if (!grid.accepts_formats()) return GridChoice<Others...>::visit_chosen(args, visit);
    }
    return visit(grid);
  }
};

template <class Arguments, class Rule = void>
struct GridsFor;

template <>
struct GridsFor<Reduce> : GridChoice<ReduceGrid<Format::Bf16>, ReduceGrid<Format::Fp16>, ReduceGrid<Format::Fp32>> {};
template <>
struct GridsFor<Convert> : GridChoice<ConvertGrid> {};
template <>
struct GridsFor<Tally> : GridChoice<TallyGrid> {};
template <>
struct GridsFor<Decide> : GridChoice<DecideStepGrid> {};
template <class Rule>
struct GridsFor<Decide, Rule> : GridChoice<DecideTensorsGrid<Rule>> {};

// Each preset reads the fp32 shard or, on a single rank, the backward pass's own gradients. Fp32 takes the first grid,
// as it has no separate weights.
template <class Rule>
struct GridsFor<Update, Rule>
    : GridChoice<UpdateGrid<Rule, FixedFormats<Format::Fp32, Format::Bf16, false>>,
                 UpdateGrid<Rule, FixedFormats<Format::Bf16, Format::Bf16, false>>,
                 UpdateGrid<Rule, FixedFormats<Format::Fp32, Format::Fp16, false>>,
                 UpdateGrid<Rule, FixedFormats<Format::Fp16, Format::Fp16, false>>,
                 UpdateGrid<Rule, FixedFormats<Format::Fp32, Format::Bf16, true>>,
                 UpdateGrid<Rule, FixedFormats<Format::Bf16, Format::Bf16, true>>, UpdateGrid<Rule, RunTimeFormats>> {};

}  // namespace shardopt::kernels
