#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardopt/kernels/arguments.hpp>
#include <shardopt/kernels/verdict.hpp>
#include <shardopt/partition/home_plan.hpp>
#include <shardopt/partition/memory_plan.hpp>
#include <shardopt/partition/pool_plan.hpp>
#include <shardopt/partition/sharding.hpp>

namespace shardopt::detail {

/// The size and inner offsets of each allocation. The engine allocates from this and MemoryPlan sums it, so the two
/// cannot differ.
class StoragePlan {
 public:
  enum VerdictPart : std::size_t {
    kSquares,
    kSpareSquares,
    kBallot,
    kBallots,
    kGroups,
    kDecision,
    kRecords,
    kCoefficients
  };
  enum MailboxPart : std::size_t { kVote, kMailedGroups, kMailedDecision };

  /// How many steps the host may run ahead of the device.
  static constexpr std::size_t kMailboxes = 4;

  StoragePlan(const Model& model, const Sharding& how) : sharding((how.check(model), how)), layout(model, how.layout) {}

  [[nodiscard]] MemoryPlan summary() const {
    MemoryPlan plan{.weights = weights.parts.bytes,
                    .gradient_buffers = gradient_buffers.bytes,
                    .accumulator = accumulator.bytes,
                    .lease_buffers = lease_buffers.bytes,
                    .receive_buffer = receive_bytes,
                    .bookkeeping = slice_bytes + verdict.bytes,
                    .host = snapshot_bytes,
                    .traffic = traffic()};
    std::size_t& on_host = sharding.pins_memory() ? plan.pinned : plan.host;
    on_host += kMailboxes * mailbox.bytes + mirror_bytes;
    for (const HomePlan* home : {&weights, &host_weights, &gradients, &state}) {
      if (home->place == Place::Device) on_host += home->all_slots_bytes();
      if (home->place == Place::Host) on_host += home->parts.bytes, plan.offload_buffers += home->all_slots_bytes();
      if (home->place == Place::File) plan.disk += home->parts.bytes, plan.host += home->all_slots_bytes();
    }
    if (gradients.place == Place::Device) plan.gradient_shard = gradients.parts.bytes;
    if (state.place == Place::Device) {
      plan.moments = Arena(by_trainable_shard([&](const Block& block) {
                       return sharding.moments * sharding.state_runs(block).moment;
                     })).bytes;
      plan.masters = state.parts.bytes - plan.moments;
    }
    return plan;
  }

  const Sharding sharding;
  const Layout layout;

  // These have one part for each block.
  const HomePlan weights = weight_home(Place::Device);
  const HomePlan host_weights = weight_home(Place::Host);
  const Arena accumulator{by_block(
      [this](const Block& block) { return sharding.schedule == Schedule::OncePerStep ? fp32_bytes(block) : 0; })};

  // These have one part for each bucket. StateRuns describes a part of `state`.
  const HomePlan gradients = gradient_home();
  const HomePlan state = state_home();

  // One slot more than the open units, so that one can be in flight.
  const PoolPlan gradient_buffers{
      layout, by_block(gradient_bytes),
      shards_gradients(sharding.stage) ? sharding.buffers.open_units + 1 : layout.blocks().size()};
  const PoolPlan lease_buffers{
      layout, by_block([this](const Block& block) { return sharding.is_replicated(block) ? 0 : weight_bytes(block); }),
      sharding.buffers.leased_units + sharding.buffers.prefetch_units};

  const std::size_t receive_bytes = largest_transfer();
  // A tensor has one slice in each bucket that it reaches, and a bucket's edge splits at most one tensor. One more
  // slice covers everything.
  const std::size_t slice_bytes = (layout.tensor_count() + layout.buckets().size() + 1) * sizeof(kernels::Slice);

  const std::size_t ballot_bytes = round_up(kernels::Ballot::bytes(layout.tensor_count()), kAlignment);
  const std::size_t groups_bytes = sharding.group_count * sharding.group_bytes;
  const Arena verdict{{sizeof(kernels::ExactSum), sizeof(kernels::ExactSum), ballot_bytes,
                       std::max({layout.ranks(), sharding.layout.replicas, sharding.verdict_ranks}) * ballot_bytes,
                       groups_bytes, sizeof(kernels::Decision), layout.tensor_count() * sizeof(kernels::TensorRecord),
                       layout.tensor_count() * sharding.coefficient_bytes}};
  const Arena mailbox{{ballot_bytes, groups_bytes, sizeof(kernels::Decision)}};
  /// The host's copy of the verdict from kDecision on, for an update that runs there.
  const std::size_t mirror_bytes = sharding.updates_on_host() ? verdict.bytes - verdict.offsets[kDecision] : 0;

  const std::size_t snapshot_bytes = sharding.snapshot ? saved_bytes() : 0;

 private:
  using Sizes = std::vector<std::size_t>;

  static std::size_t weight_bytes(const Block& block) { return block.elements * size_of(block.kind.formats.weight); }
  static std::size_t gradient_bytes(const Block& block) {
    return block.kind.frozen ? 0 : block.elements * size_of(block.kind.formats.gradient);
  }
  static std::size_t fp32_bytes(const Block& block) { return block.kind.frozen ? 0 : block.elements * sizeof(float); }

  template <class BytesOf>
  [[nodiscard]] Sizes by_block(const BytesOf& bytes_of) const {
    Sizes bytes(layout.blocks().size());
    std::transform(layout.blocks().begin(), layout.blocks().end(), bytes.begin(), bytes_of);
    return bytes;
  }

  template <class BytesPerElement>
  [[nodiscard]] Sizes by_trainable_shard(const BytesPerElement& bytes_per_element) const {
    Sizes bytes;
    for (const Bucket& bucket : layout.buckets()) {
      const Block& block = layout.blocks()[bucket.block];
      bytes.push_back(block.kind.frozen ? 0 : bucket.shard_elements * bytes_per_element(block));
    }
    return bytes;
  }

  [[nodiscard]] HomePlan weight_home(Place place) const {
    const auto is_here = [&](const Block& block) {
      return sharding.has_weights_on_host(block) == (place == Place::Host);
    };
    const Sizes held = by_block([&](const Block& block) {
      return is_here(block) ? weight_bytes(block) / (sharding.is_replicated(block) ? 1 : layout.ranks()) : 0;
    });
    const Sizes relayed = by_trainable_shard([&](const Block& block) {
      return is_here(block) && sharding.relays_weights(block) ? size_of(block.kind.formats.weight) : 0;
    });
    return {place, held, relayed, sharding.offloading.buffers};
  }

  // The reduction always runs on the device.
  [[nodiscard]] HomePlan gradient_home() const {
    const Sizes held = by_trainable_shard([](const Block&) { return sizeof(float); });
    if (!sharding.leaves_gpu()) return {Place::Device, held, {}, 0};
    return {Place::Host, held, held, sharding.offloading.buffers};
  }

  [[nodiscard]] HomePlan state_home() const {
    const Sizes held = by_trainable_shard(
        [&](const Block& block) { return sharding.state_runs(block).before_moment(sharding.moments); });
    if (sharding.offload == Offload::Nvme) return {Place::File, held, held, sharding.offloading.buffers};
    if (!sharding.leaves_gpu()) return {Place::Device, held, {}, 0};
    return {Place::Host, held, held, sharding.updates_on_host() ? 0 : sharding.offloading.buffers};
  }

  [[nodiscard]] std::size_t saved_bytes() const {
    std::size_t bytes = 0;
    for (const Block& block : layout.blocks())
      bytes += block.kind.frozen ? weight_bytes(block) : (1 + sharding.moments) * fp32_bytes(block);
    return bytes / layout.ranks();
  }

  [[nodiscard]] Traffic traffic() const {
    const std::size_t ranks = layout.ranks();
    Traffic result{.disk = state.place == Place::File ? 2 * state.parts.bytes : 0};
    for (const Block& block : layout.blocks()) {
      const std::size_t reduced =
          sharding.schedule == Schedule::OncePerStep ? fp32_bytes(block) : gradient_bytes(block);
      const std::size_t refreshes = block.kind.frozen ? 0 : 1;
      result.to_ranks +=
          (reduced + (sharding.is_replicated(block) ? refreshes : 2) * weight_bytes(block)) / ranks * (ranks - 1);
      result.over_host_link +=
          ((sharding.relays_weights(block) ? 1U : 0U) + (sharding.has_weights_on_host(block) ? 2U : 0U)) *
          weight_bytes(block) / ranks;
    }
    result.to_ranks += 2 * gradients.parts.bytes / sharding.layout.replicas * (sharding.layout.replicas - 1);
    if (sharding.leaves_gpu()) result.over_host_link += gradients.parts.bytes;
    if (sharding.leaves_gpu() && !sharding.updates_on_host())
      result.over_host_link += gradients.parts.bytes + 2 * state.parts.bytes;
    return result;
  }

  // In fp32, which a native reduction sends. So the plan does not depend on the communicator.
  [[nodiscard]] std::size_t largest_transfer() const {
    if (layout.ranks() * sharding.layout.replicas == 1) return 0;
    std::size_t largest = 0;
    for (const Bucket& bucket : layout.buckets()) largest = std::max(largest, bucket.elements * sizeof(float));
    return largest;
  }
};

}  // namespace shardopt::detail
