#pragma once

#include <array>
#include <string>
#include <string_view>

#include <shardopt/kernels/rules/lion.hpp>
#include <shardopt/kernels/rules/sgd.hpp>
#include <shardopt/partitioned_optimizer.hpp>

namespace shardopt {

using AnyOptions = BasicOptions<AnyGroup>;

namespace detail {

template <class Value, std::size_t N>
Value choose_by_name(std::string_view what, std::string_view name, const std::array<Value, N>& choices) {
  std::string known;
  for (const Value& value : choices) {
    if (name_of(value) == name) return value;
    known += known.empty() ? "" : &value == &choices.back() ? " or " : ", ";
    known += name_of(value);
  }
  throw ConfigError({"the ", what, " is ", quote(name), ", but must be ", known});
}

}  // namespace detail

/// A Strategy as flags or a configuration spell it.
struct StrategyNames {
  int stage = 2;
  std::string_view precision = "fp32";
  std::string_view offload = "none";
  std::string_view rule = "adam";

  [[nodiscard]] Strategy parse() const {
    Setting{"the stage", static_cast<double>(stage), 1, 4}.check();
    return {static_cast<Stage>(stage), detail::choose_by_name("precision", precision, kPresetFormats),
            detail::choose_by_name("offload policy", offload, std::array{Offload::None, Offload::Cpu, Offload::Nvme}),
            detail::choose_by_name("rule", rule, std::array{RuleKind::Adam, RuleKind::Sgd, RuleKind::Lion})};
  }
};

/// A PartitionedOptimizer whose policies and rule are chosen at run time. Its leases and gradients give `Elements`,
/// which carry their format, in place of typed spans.
class AnyOptimizer : public BasicOptimizer<AnyElement, AnyElement> {
  template <class Visitor>
  static auto visit_rule(RuleKind kind, const Visitor& visit) {
    if (kind == RuleKind::Sgd) return visit(std::type_identity<Sgd>{});
    return kind == RuleKind::Lion ? visit(std::type_identity<Lion>{}) : visit(std::type_identity<Adam>{});
  }

 public:
  [[nodiscard]] static MemoryPlan plan(const Strategy& strategy, const Model& model, RankCounts ranks,
                                       const AnyOptions& options = {}, Processor device = Processor::Gpu) {
    return configure(strategy, options).plan(model, ranks, device);
  }

  /// Collective. `comm` is a Communicator or a Topology.
  template <class Comm>
  AnyOptimizer(const Strategy& strategy, const Model& model, Comm&& comm, const AnyOptions& options = {})
      : BasicOptimizer(detail::kMakeEngine(
            visit_rule(strategy.rule,
                       [&]<class Rule>(std::type_identity<Rule>) { return detail::backend_of<Rule>(comm); }),
            model, configure(strategy, options))) {}

  [[nodiscard]] AnyGroup group(GroupId id) const { return AnyGroup::of(engine().group(id)); }

 private:
  static detail::Configuration configure(const Strategy& strategy, const AnyOptions& options) {
    return visit_rule(strategy.rule, [&]<class Rule>(std::type_identity<Rule>) {
      return detail::Configuration::of<Rule>(strategy, options, [](const AnyGroup& group) {
        return group.apply_to(detail::GroupSettings::of<Rule>({}), Rule::kName);
      });
    });
  }
};

}  // namespace shardopt
