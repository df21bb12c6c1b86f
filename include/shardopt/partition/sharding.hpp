#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <shardopt/core/setting.hpp>
#include <shardopt/partition/layout.hpp>
#include <shardopt/policy/options.hpp>
#include <shardopt/policy/stage.hpp>

namespace shardopt::detail {

/// A bucket's part of the state is these runs, one after the other. Each size is in bytes per element.
struct StateRuns {
  std::size_t masters = 0;       ///< 0 if the weights serve as such
  std::size_t lower_halves = 0;  ///< of split masters, whose upper halves are the run before, or the weights
  std::size_t moment = 0;        ///< one run for each

  [[nodiscard]] std::size_t before_moment(std::size_t index) const { return masters + lower_halves + index * moment; }
};

/// Everything but the model that decides what a rank keeps, and where.
struct Sharding {
  Stage stage = Stage::One;
  LayoutOptions layout;
  std::size_t verdict_ranks = 1;
  Schedule schedule = Schedule::EveryPass;
  BufferOptions buffers;
  Processor device = Processor::Cpu;
  Offload offload = Offload::None;
  OffloadOptions offloading{};
  bool snapshot = false;
  std::uint32_t rounding_seed = 0;
  std::size_t moments = 0;  ///< per element
  std::size_t group_count = 0;
  std::size_t group_bytes = 0;        ///< per group
  std::size_t coefficient_bytes = 0;  ///< per tensor

  [[nodiscard]] bool leaves_gpu() const { return offload != Offload::None && device == Processor::Gpu; }
  /// Whether the calling thread runs the update, rather than the device's stream.
  [[nodiscard]] bool updates_on_host() const {
    return offload == Offload::Nvme || (leaves_gpu() && offloading.update_on == Processor::Cpu);
  }
  [[nodiscard]] bool pins_memory() const { return !leaves_gpu() || offloading.pin_memory; }

  /// A single rank's only pass is the sum already, so the update can read the buffers that the pass wrote.
  [[nodiscard]] bool may_borrow_gradients() const {
    return layout.ranks * layout.replicas == 1 && schedule != Schedule::OncePerStep && !leaves_gpu();
  }

  [[nodiscard]] bool has_weights_on_host(const Block& block) const {
    return leaves_gpu() && offloading.weights && !block.kind.resident;
  }
  /// Whether every rank always holds all of the block's weights, on its device.
  [[nodiscard]] bool is_replicated(const Block& block) const {
    return !has_weights_on_host(block) && (!shards_weights(stage) || block.kind.resident || layout.ranks == 1);
  }
  /// Whether the block's weights are out of the update's reach.
  [[nodiscard]] bool relays_weights(const Block& block) const {
    return !block.kind.frozen && leaves_gpu() && has_weights_on_host(block) != updates_on_host();
  }
  [[nodiscard]] bool has_masters(const Block& block) const {
    return !block.kind.frozen && (block.kind.formats.weight != block.kind.formats.master() || relays_weights(block));
  }

  [[nodiscard]] StateRuns state_runs(const Block& block) const {
    const Formats& formats = block.kind.formats;
    return {.masters = has_masters(block) ? size_of(formats.master()) : 0,
            .lower_halves = formats.splits_masters ? sizeof(BFloat16) : 0,
            .moment = size_of(formats.moment)};
  }

  [[nodiscard]] std::vector<Setting> settings() const {
    const auto units = [](std::string_view name, std::size_t count, double at_least) {
      return Setting{name, static_cast<double>(count), at_least, Model::kMaxUnits + 1.0};
    };
    return {{"the stage", static_cast<double>(stage), 1, 4},
            units("buffers.open_units", buffers.open_units, 1),
            units("buffers.leased_units", buffers.leased_units, 1),
            units("buffers.prefetch_units", buffers.prefetch_units, 0),
            {"buffers.automatic_prefetch", buffers.automatic_prefetch ? 1.0 : 0.0},
            {"snapshot", snapshot ? 1.0 : 0.0},
            {"rounding_seed", static_cast<double>(rounding_seed)},
            {"offload.weights", offloading.weights ? 1.0 : 0.0},
            {"offload.buffers", static_cast<double>(offloading.buffers), 1, 65}};
  }

  void check(const Model& model) const {
    for (const Setting& setting : settings()) setting.check();
    if (layout.formats.splits_masters && layout.formats.weight != Format::Bf16)
      throw ConfigError({"split masters need bf16 weights"});
    if (layout.formats.moment == Format::Fp16)
      throw ConfigError({"fp16 has too little range for moments; use fp32 or bf16"});
    if (schedule == Schedule::OncePerStep && shards_gradients(stage)) {
      throw ConfigError({"Schedule::OncePerStep keeps whole gradients on every rank, so it needs Stage::One"});
    }
    if (offload != Offload::None && offloading.weights && !shards_weights(stage)) {
      throw ConfigError({"offload.weights moves weight shards, so it needs Stage::Three"});
    }
    if (offload == Offload::Nvme && offloading.update_on != Processor::Cpu) {
      throw ConfigError({"NvmeOffload updates on the CPU; for offload.update_on = Processor::Gpu, use CpuOffload"});
    }
    for (const TensorSpec& spec : model.tensors()) {
      if (spec.group < group_count) continue;
      throw ConfigError({"tensor ", quote(spec.name), " is in group ", spec.group, ", but the options list ",
                         group_count, " groups"});
    }
  }
};

}  // namespace shardopt::detail
