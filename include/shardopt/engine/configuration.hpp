#pragma once

#include <cstddef>
#include <new>
#include <optional>
#include <string_view>
#include <vector>

#include <shardopt/core/setting.hpp>
#include <shardopt/kernels/rules/rule.hpp>
#include <shardopt/partition/storage_plan.hpp>
#include <shardopt/policy/strategy.hpp>

namespace shardopt::detail {

/// The template arguments and options of an optimizer, as plain values.
struct Configuration {
  Sharding sharding;
  std::optional<double> max_gradient_norm;
  LossScaling loss_scaling;
  std::uint32_t max_consecutive_skips = 0;
  std::string_view rule;
  void (*encode_group)(const GroupSettings&, std::byte*);
  std::vector<GroupSettings> groups{};

  /// `settings_of` turns one of the options' groups into the rule's settings.
  template <UpdateRule Rule, class Group, class SettingsOf>
  static Configuration of(const Strategy& strategy, const BasicOptions<Group>& options, const SettingsOf& settings_of) {
    Configuration result{
        .sharding = {.stage = strategy.stage,
                     .layout = {.formats = strategy.formats, .bucket_elements = options.bucket_elements},
                     .schedule = options.schedule,
                     .buffers = options.buffers,

                     .offload = strategy.offload,
                     .offloading = options.offload,
                     .snapshot = options.snapshot,
                     .rounding_seed = options.rounding_seed,
                     .moments = Rule::kMoments,
                     .group_count = options.groups.size(),
                     .group_bytes = sizeof(typename Rule::Group),
                     .coefficient_bytes = sizeof(Rule)},
        .max_gradient_norm = options.max_gradient_norm,
        .loss_scaling = options.loss_scaling,
        .max_consecutive_skips = options.max_consecutive_skips,
        .rule = Rule::kName,
        .encode_group = [](const GroupSettings& settings, std::byte* to) {
          new (to) typename Rule::Group(settings.as_group<Rule>());
        }};
    for (const auto& group : options.groups) result.groups.push_back(settings_of(group));
    return result;
  }

  void place(RankCounts ranks, Processor device) {
    Setting{"the number of ranks of the verdict", static_cast<double>(ranks.verdict), 1, Layout::kMaxRanks + 1.0}
        .check();
    sharding.layout.ranks = static_cast<std::size_t>(ranks.shards);
    sharding.layout.replicas = static_cast<std::size_t>(ranks.replicas);
    sharding.verdict_ranks = static_cast<std::size_t>(ranks.verdict);
    sharding.device = device;
    sharding.layout.is_offloaded = sharding.offload == Offload::Nvme || sharding.leaves_gpu();
    sharding.layout.prefers_few_buckets =
        device == Processor::Gpu && sharding.may_borrow_gradients() && !shards_gradients(sharding.stage);
  }

  [[nodiscard]] MemoryPlan plan(const Model& model, RankCounts ranks, Processor device) && {
    place(ranks, device);
    return StoragePlan(model, sharding).summary();
  }

  [[nodiscard]] kernels::VerdictRules verdict_rules() const {
    return {.max_norm = max_gradient_norm.value_or(0),
            .scales_loss = sharding.layout.formats.scales_loss(),
            .scaling = loss_scaling,
            .max_consecutive_skips = max_consecutive_skips};
  }

  /// Checks all but the sharding, which the StoragePlan checks.
  void check() const {
    for (const Setting& setting : verdict_settings()) setting.check();
    for (GroupId id = 0; id < groups.size(); ++id) groups[id].check(id);
  }

  [[nodiscard]] std::vector<Setting> verdict_settings() const {
    return {{"max_gradient_norm", max_gradient_norm.value_or(1), Setting::kPositive},
            {"max_consecutive_skips", static_cast<double>(max_consecutive_skips)},
            {"loss_scaling.minimum", loss_scaling.minimum, Setting::kPositive},
            {"loss_scaling.initial", loss_scaling.initial, loss_scaling.minimum},
            {"loss_scaling.maximum", loss_scaling.maximum, loss_scaling.initial},
            {"loss_scaling.growth_interval", static_cast<double>(loss_scaling.growth_interval), 1},
            {"loss_scaling.hysteresis", static_cast<double>(loss_scaling.hysteresis), 1}};
  }
};

}  // namespace shardopt::detail
