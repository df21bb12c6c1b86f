#pragma once

#include <cstddef>
#include <optional>

#include <shardopt/device/affinity.hpp>
#include <shardopt/engine/state_store.hpp>
#include <shardopt/engine/verdict.hpp>
#include <shardopt/engine/weight_store.hpp>

namespace shardopt::detail {

/// Applies the latest verdict to every trainable bucket.
///
/// On the stream it does not know the verdict yet, so it runs for a skipped step too, and the kernels change nothing.
/// On the host it works on one bucket while the stream uploads and gathers the one before.
class Updater {
 public:
  /// `neighbours` is the number of ranks that share this one's processors.
  Updater(Channel& channel, const StoragePlan& plan, Verdict& verdict, const GradientReducer& reducer,
          const StateStore& states, WeightStore& weights, int neighbours)
      : channel_(channel), plan_(plan), verdict_(verdict), reducer_(reducer), states_(states), weights_(weights) {
    if (side_ == Side::Stream || cpu_ != nullptr) return;
    cpu_ = &own_cpu_.emplace(plan.sharding.offloading.threads.value_or(fair_thread_count(neighbours)),
                             CpuFeatures::detect().best_isa());
  }

  void apply() {
    states_.state().begin_sweep();
    if (side_ == Side::Host) states_.gradients().join();
    const Verdict::Tables tables = side_ == Side::Host ? verdict_.bring_to_host() : verdict_.on_device();
    if (side_ == Side::Host && tables.decision->outcome != Outcome::Applied) return;
    for (std::size_t bucket = 0; bucket < plan_.layout.buckets().size(); ++bucket) {
      if (plan_.layout.block_of(bucket).kind.frozen) continue;
      update(bucket, tables);
      weights_.refresh(bucket);  // at once, while the new weights are still in cache
    }
    weights_.join();
  }

 private:
  void update(std::size_t bucket, const Verdict::Tables& tables) {
    const Block& block = plan_.layout.block_of(bucket);
    const std::size_t count = plan_.layout.buckets()[bucket].shard_elements;
    const Visit state_visit = states_.state_visit(bucket, side_);
    const Visit gradient_visit = states_.gradient_visit(bucket, side_, Use::Read);
    const Visit weight_visit = weights_.visit(bucket, side_);

    std::byte* const state = states_.state().open(state_visit);
    if (state == nullptr && state_visit.bytes > 0) return;
    const ConstElements shard{states_.gradients().open(gradient_visit), count, Format::Fp32};
    const Elements weights{weights_.home(bucket).open(weight_visit), count, block.kind.formats.weight};
    const StateRuns runs = plan_.sharding.state_runs(block);
    const bool has_masters = runs.masters > 0;
    run({.slices = states_.slices(bucket, side_),
         .gradient = reducer_.is_borrowing() ? reducer_.borrowed(bucket) : shard,
         .masters = {has_masters ? state : weights.data,
                     runs.lower_halves > 0 ? reinterpret_cast<BFloat16*>(state + runs.masters * count) : nullptr},
         .moments = {state + runs.before_moment(0) * count, count, block.kind.formats.moment},
         .weights = has_masters ? weights : Elements{},
         .decision = tables.decision,
         .tensors = tables.tensors,
         .coefficients = tables.coefficients,
         .writes_idle_weights = plan_.sharding.relays_weights(block)});
    weights_.home(bucket).close(weight_visit);
    states_.gradients().close(gradient_visit);
    states_.state().close(state_visit);
  }

  void run(const kernels::Update& kernel) {
    if (side_ == Side::Host) return channel_.backend().run_on(*cpu_, kernel);
    channel_.backend().launch(kernel, channel_.stream());
  }

  Channel& channel_;
  const StoragePlan& plan_;
  Verdict& verdict_;
  const GradientReducer& reducer_;
  const StateStore& states_;
  WeightStore& weights_;
  Side side_ = plan_.sharding.updates_on_host() ? Side::Host : Side::Stream;
  CpuExecutor* cpu_ = channel_.backend().executor();
  std::optional<CpuExecutor> own_cpu_;
};

}  // namespace shardopt::detail
