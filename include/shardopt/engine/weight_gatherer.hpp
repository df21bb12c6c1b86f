#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include <shardopt/engine/slot_pool.hpp>
#include <shardopt/engine/stream_set.hpp>
#include <shardopt/engine/unit_predictor.hpp>
#include <shardopt/engine/weight_store.hpp>

namespace shardopt::detail {

/// Leases units' weights, gathering the blocks that are not replicated.
///
/// Whether a block is gathered depends only on the calls of `lease` and `prefetch`, which all ranks make alike,
/// and never on when a rank ends its leases. So each size class has a short list of cached blocks that is the same
/// on every rank, and a lease only keeps a slot from being reused.
class WeightGatherer {
 public:
  WeightGatherer(Channel& channel, const Model& model, const StoragePlan& plan, const WeightStore& store)
      : channel_(channel),
        model_(model),
        plan_(plan),
        store_(store),
        pool_(channel, plan.lease_buffers, options().max_extra_bytes, Placing::Device, "the lease buffers"),
        holdings_(plan.layout.blocks().size()),
        cached_(plan.lease_buffers.classes.size()),
        unit_leases_(model.unit_count()),
        predictor_(model.unit_count()) {
    for (std::size_t size_class = 0; size_class < cached_.size(); ++size_class) {
      cached_[size_class].reserve(plan.lease_buffers.classes[size_class].slots);
    }
  }

  void lease(UnitId unit, Stream stream) {
    if (is_sharded(unit)) {
      fetch(unit);
      if (options().automatic_prefetch) fetch_ahead_of(unit);
      // Only now, so that a call that was refused an extra buffer can be made again.
      predictor_.observe(unit);
      channel_.note(unit);
    }
    for (const std::size_t block : plan_.layout.blocks_of(unit)) fence_of(block).hold(stream);
    channel_.backend().poll();
    for (const std::size_t block : plan_.layout.blocks_of(unit)) ++holdings_[block].leases;
    ++unit_leases_[unit];
    if (is_sharded(unit)) ++sharded_leases_;
    readers_.add(stream);
  }

  void release(UnitId unit, Stream stream) {
    --unit_leases_[unit];
    if (is_sharded(unit)) --sharded_leases_;
    readers_.remove(stream);
    for (const std::size_t block : plan_.layout.blocks_of(unit)) {
      while_tearing_down([&] { fence_of(block).extend_to(stream); });
      --holdings_[block].leases;
      free_if_unused(block);
    }
  }

  void prefetch(UnitId unit) {
    if (!is_sharded(unit)) return;
    fetch(unit);
    channel_.note(~unit);
  }

  /// The tensor's unit must be leased. Nothing that this reads changes until then, so it needs no lock.
  [[nodiscard]] ConstElements weights(TensorId tensor) const {
    const Placement& place = plan_.layout.placement(tensor);
    if (place.elements == 0) return {.format = plan_.layout.formats_of(model_[tensor]).weight};
    const Block& layout = plan_.layout.blocks()[place.block];
    const Slot* slot = holdings_[place.block].slot;
    const Elements block =
        slot == nullptr ? store_.whole(place.block) : Elements{slot->data, layout.elements, layout.kind.formats.weight};
    return block.slice(place.offset, place.elements);
  }

  /// The streams of the leases that have not ended.
  [[nodiscard]] const StreamSet& readers() const { return readers_; }

  /// Throws if changing the weights would leave a gathered copy stale in the user's hands.
  void check_no_lease(std::string_view operation) const {
    for (UnitId unit = 0; sharded_leases_ > 0 && unit < unit_leases_.size(); ++unit) {
      if (unit_leases_[unit] == 0 || !is_sharded(unit)) continue;
      throw UsageError({operation, " changes the weights, but unit ", unit, " is still leased; end the lease first"});
    }
  }

  /// Forgets every gathered block.
  void invalidate() {
    for (std::vector<std::size_t>& cached : cached_) {
      while (!cached.empty()) evict_oldest(cached);
    }
  }

 private:
  struct Holding {
    bool is_cached = false;
    Slot* slot = nullptr;
    std::size_t leases = 0;
  };

  [[nodiscard]] const BufferOptions& options() const { return plan_.sharding.buffers; }
  [[nodiscard]] bool is_sharded(UnitId unit) const {
    return shards_weights(plan_.sharding.stage) && !model_.is_resident(unit);
  }
  [[nodiscard]] const Fence& fence_of(std::size_t block) const {
    return holdings_[block].slot != nullptr ? holdings_[block].slot->fence : store_.fence(block);
  }

  void fetch_ahead_of(UnitId unit) {
    UnitPredictor::Trail trail = predictor_.trail().then(unit);
    for (std::size_t ahead = 0; ahead < options().prefetch_units; ++ahead) {
      const std::optional<UnitId> next = predictor_.after(trail);
      if (!next) return;
      fetch(*next);
      trail = trail.then(*next);
    }
  }

  void fetch(UnitId unit) {
    for (const std::size_t block : plan_.layout.blocks_of(unit)) {
      if (plan_.sharding.is_replicated(plan_.layout.blocks()[block])) continue;
      std::vector<std::size_t>& cached = cached_[pool_.class_of(block)];
      if (holdings_[block].is_cached) {
        std::erase(cached, block);
      } else {
        make_room(unit, block, cached);
        gather(unit, block);
      }
      cached.push_back(block);
      holdings_[block].is_cached = true;
    }
  }

  // May throw, but only before anything changes.
  void make_room(UnitId unit, std::size_t block, std::vector<std::size_t>& cached) {
    const bool is_full = cached.size() > options().prefetch_units;
    const bool frees_a_slot = is_full && holdings_[cached.front()].leases == 0;
    if (holdings_[block].slot == nullptr && pool_.free_slots(block) == 0 && !frees_a_slot) {
      pool_.grow(block, {"unit ", unit,
                         " is gathered while more units are held than buffers.leased_units and "
                         "buffers.prefetch_units allow"});
    }
    if (is_full) evict_oldest(cached);
  }

  void evict_oldest(std::vector<std::size_t>& cached) {
    holdings_[cached.front()].is_cached = false;
    free_if_unused(cached.front());
    cached.erase(cached.begin());
  }

  void free_if_unused(std::size_t block) {
    Holding& holding = holdings_[block];
    if (holding.slot == nullptr || holding.leases > 0 || holding.is_cached) return;
    pool_.give_back(*std::exchange(holding.slot, nullptr));
    channel_.statistics().gathered_bytes -= pool_.slot_bytes(block);
  }

  void gather(UnitId unit, std::size_t block) {
    Holding& holding = holdings_[block];
    // An old lease may have kept the block here. Other ranks still need this one's shards, so it takes part, and
    // drops what it receives.
    const bool is_here = holding.slot != nullptr;
    if (is_here && plan_.layout.ranks() == 1) return;
    if (!is_here) {
      holding.slot = &pool_.take(block);
      holding.slot->fence.hold(channel_.stream());
      channel_.statistics().gathered_bytes += pool_.slot_bytes(block);
    }
    const Block& layout = plan_.layout.blocks()[block];
    for (std::size_t bucket = layout.first_bucket; bucket < layout.end_bucket; ++bucket) {
      const std::size_t offset = plan_.layout.buckets()[bucket].offset * size_of(layout.kind.formats.weight);
      store_.gather(channel_.next_label(Purpose::Lease, unit, bucket), bucket,
                    is_here ? channel_.scratch() : holding.slot->data + offset);
    }
    if (!is_here) holding.slot->fence.move_to(channel_.stream());
  }

  Channel& channel_;
  const Model& model_;
  const StoragePlan& plan_;
  const WeightStore& store_;
  SlotPool pool_;
  std::vector<Holding> holdings_;                 // by block
  std::vector<std::vector<std::size_t>> cached_;  // by size class, the least recently used block first
  std::vector<std::size_t> unit_leases_;
  std::size_t sharded_leases_ = 0;  // so that writing every tensor stays linear
  StreamSet readers_;
  UnitPredictor predictor_;
};

}  // namespace shardopt::detail
