#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include <shardopt/engine/homes/memory_homes.hpp>

namespace shardopt::detail {

/// The weights that a rank always holds: all of a replicated block, and its own shards of any other.
class WeightStore {
 public:
  WeightStore(Channel& channel, const StoragePlan& plan)
      : channel_(channel),
        plan_(plan),
        on_device_(channel, plan.weights, Placing::Sendable, "the weights"),
        on_host_(channel, plan.host_weights, "the weights"),
        fence_(channel.backend()),
        block_fences_(plan.layout.blocks().size()) {
    for (std::size_t block = 0; block < block_fences_.size(); ++block) {
      if (plan.sharding.is_replicated(plan.layout.blocks()[block])) block_fences_[block].emplace(channel.backend());
    }
  }

  /// Orders a change of the weights with the user's streams.
  [[nodiscard]] const Fence& fence() const { return fence_; }

  /// Orders the leases of a replicated block and the engine's writes to it.
  [[nodiscard]] const Fence& fence(std::size_t block) const { return *block_fences_[block]; }

  /// Puts the engine's later work after the leases that have ended.
  void wait_for_readers() const {
    for (const std::optional<Fence>& each : block_fences_) {
      if (each) each->hold(channel_.stream());
    }
  }

  /// Puts later leases of every block after the engine's work so far.
  void publish_all() const {
    for (const std::optional<Fence>& each : block_fences_) {
      if (each) each->move_to(channel_.stream());
    }
  }

  [[nodiscard]] bool is_replicated(std::size_t bucket) const {
    return plan_.sharding.is_replicated(plan_.layout.block_of(bucket));
  }

  /// Only for a replicated block.
  [[nodiscard]] Elements whole(std::size_t block) const {
    const Block& layout = plan_.layout.blocks()[block];
    return {on_device_.memory().at(plan_.weights.parts.offsets[block]), layout.elements, layout.kind.formats.weight};
  }

  [[nodiscard]] Home& home(std::size_t bucket) {
    if (is_on_host(bucket)) return on_host_;
    return on_device_;
  }

  /// To this rank's shard, in the bucket's home.
  [[nodiscard]] Visit visit(std::size_t bucket, Side side = Side::Stream) const {
    const Bucket& layout = plan_.layout.buckets()[bucket];
    const std::size_t element_bytes = size_of(plan_.layout.block_of(bucket).kind.formats.weight);
    const std::size_t start =
        is_replicated(bucket) ? plan_.layout.shard_start(bucket, channel_.rank()) : layout.shard_offset;
    const Arena& blocks = (is_on_host(bucket) ? plan_.host_weights : plan_.weights).parts;
    return {bucket, blocks.offsets[layout.block] + start * element_bytes, layout.shard_elements * element_bytes, side,
            Use::Overwrite};
  }

  /// Puts the engine's later work after new weights that are on their way to the host.
  void join() { on_host_.join(); }

  /// Enqueues the gather of all ranks' shards of a bucket into `whole`.
  void gather(const Label& label, std::size_t bucket, std::byte* whole) const {
    const Visit shard = visit(bucket);
    if (!is_on_host(bucket))
      return channel_.gather_bucket({label, on_device_.memory().at(shard.offset), whole, shard.bytes});
    std::byte* own = whole + channel_.rank() * shard.bytes;
    channel_.backend().copy(own, on_host_.memory().at(shard.offset), shard.bytes, channel_.stream());
    channel_.gather_bucket({label, own, whole, shard.bytes});
  }

  /// Brings in the other ranks' shards of a replicated bucket, after every rank has changed its own. Leases of
  /// the block wait only until its last bucket is in.
  void refresh(std::size_t bucket) const {
    if (!is_replicated(bucket)) return;
    const Bucket& layout = plan_.layout.buckets()[bucket];
    gather(channel_.next_label(Purpose::Refresh, 0, bucket), bucket,
           whole(layout.block).slice(layout.offset, layout.elements).data);
    if (bucket + 1 == plan_.layout.block_of(bucket).end_bucket) fence(layout.block).move_to(channel_.stream());
  }

 private:
  [[nodiscard]] bool is_on_host(std::size_t bucket) const {
    return plan_.sharding.has_weights_on_host(plan_.layout.block_of(bucket));
  }

  Channel& channel_;
  const StoragePlan& plan_;
  DeviceHome on_device_;
  HostHome on_host_;
  Fence fence_;
  std::vector<std::optional<Fence>> block_fences_;
};

}  // namespace shardopt::detail
