#pragma once

#include <shardopt/basic_optimizer.hpp>
#include <shardopt/engine/backend_for.hpp>
#include <shardopt/engine/make_engine.hpp>
#include <shardopt/kernels/rules/adam.hpp>
#include <shardopt/policy/offload.hpp>

namespace shardopt {

namespace detail {

template <class P>
using OptimizerFor = BasicOptimizer<typename CheckedPrecision<P>::Weight, typename CheckedPrecision<P>::Gradient>;

}  // namespace detail

template <class Rule = Adam>
using Options = BasicOptions<typename Rule::Group>;

/// One rank's part of an optimizer whose state is split over the ranks of a communicator. BasicOptimizer has its calls.
template <Stage S, class P, class O = NoOffload, class Rule = Adam>
class PartitionedOptimizer : public detail::OptimizerFor<P> {
  static_assert(S == Stage::One || S == Stage::Two || S == Stage::Three,
                "shardopt: the stage must be Stage::One, Stage::Two or Stage::Three");
  static_assert(OffloadPolicy<O>, "shardopt: the offload policy must be NoOffload, CpuOffload or NvmeOffload");

  static_assert(UpdateRule<Rule>, "shardopt: the rule must model UpdateRule, as Adam does");

 public:
  using Group = typename Rule::Group;

  /// What each rank would allocate. It allocates none of it. Only offload depends on the `device`.
  [[nodiscard]] static MemoryPlan plan(const Model& model, RankCounts ranks, const Options<Rule>& options = {},
                                       Processor device = Processor::Gpu) {
    return configure(options).plan(model, ranks, device);
  }

  /// Collective. `comm` is a Communicator or a Topology. It copies the model and borrows the communicators, which must
  /// outlive it and its leases and passes.
  template <class Comm>
  PartitionedOptimizer(const Model& model, Comm&& comm, const Options<Rule>& options = {})
      : detail::OptimizerFor<P>(detail::kMakeEngine(detail::backend_of<Rule>(comm), model, configure(options))) {}

  [[nodiscard]] Group group(GroupId id) const { return this->engine().group(id).template as_group<Rule>(); }

  using detail::OptimizerFor<P>::set_group;

  /// Replaces every setting. It is a template so that a braced list, whose omissions would be defaults, cannot match.
  template <std::same_as<Group> WholeGroup>
  void set_group(GroupId id, const WholeGroup& values) {
    this->engine().set_group(id, detail::GroupSettings::of<Rule>(values));
  }

 private:
  static detail::Configuration configure(const Options<Rule>& options) {
    return detail::Configuration::of<Rule>({.stage = S, .formats = P::kFormats, .offload = O::kOffload}, options,
                                           detail::GroupSettings::of<Rule>);
  }
};

}  // namespace shardopt
