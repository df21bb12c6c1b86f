#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <utility>
#include <vector>

#include <shardopt/engine/gradient_reducer.hpp>
#include <shardopt/engine/slot_pool.hpp>
#include <shardopt/engine/stream_set.hpp>

namespace shardopt::detail {

/// Takes in one backward pass's gradients, in any order, and hands whole blocks to the reducer in a fixed one: from
/// the last block to the first.
class GradientCollector {
 public:
  GradientCollector(Channel& channel, const Model& model, const StoragePlan& plan, GradientReducer& reducer)
      : channel_(channel),
        model_(model),
        layout_(plan.layout),
        reducer_(reducer),
        // At stage 3 reductions mix with gathers, so they must start at calls that all ranks make alike.
        pushes_start_reductions_(!shards_weights(plan.sharding.stage)),
        pool_(channel, plan.gradient_buffers, plan.sharding.buffers.max_extra_bytes, Placing::Sendable,
              "the gradient buffers"),
        tensors_(layout_.tensor_count()),
        blocks_(layout_.blocks().size()),
        unit_is_done_(model.unit_count()) {
    if (!plan.sharding.may_borrow_gradients() || !shards_gradients(plan.sharding.stage)) return;
    for (std::size_t block = 0; block < blocks_.size(); ++block)
      shard_slots_.emplace_back(channel.backend(), reducer.get_shard_memory(block), 0);
  }

  GradientCollector(const GradientCollector&) = delete;
  GradientCollector& operator=(const GradientCollector&) = delete;

  // In mid-pass the user's kernels may still be writing.
  ~GradientCollector() {
    for (const BlockProgress& block : blocks_) {
      if (block.slot != nullptr) while_tearing_down([&] { writers_.extend(block.slot->fence); });
    }
  }

  void begin() {
    // An update may still read the last pass's buffers, or the shard that this pass writes.
    if (is_borrowed_ && shard_slots_.empty()) pool_.reserve_all_for(channel_.stream());
    is_borrowed_ = reducer_.is_borrowing();
    if (writes_into_shard()) {
      for (const Slot& slot : shard_slots_) slot.fence.move_to(channel_.stream());
    }
    std::fill(tensors_.begin(), tensors_.end(), TensorProgress{});
    std::fill(unit_is_done_.begin(), unit_is_done_.end(), false);
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
      blocks_[block] = {.waiting_for = is_frozen(block) ? 0 : layout_.blocks()[block].tensors.size()};
    }
    blocks_left_ = blocks_.size();
    writers_.clear();
  }

  /// Makes the unit's gradients writable by work on `stream`.
  void open(UnitId unit, Contents contents, Stream stream) {
    check_not_done(unit);
    writers_.add(stream);
    for (const std::size_t block : layout_.blocks_of(unit)) {
      if (is_frozen(block) || block >= blocks_left_) continue;
      const Fence& fence = slot_for(block, unit).fence;
      fence.hold(stream);
      if (contents == Contents::Zeros) zero_unwritten(block, layout_.tensors_of(unit), stream);
      fence.move_to(stream);
    }
    channel_.backend().poll();
  }

  /// Where the user writes a tensor's gradient. Asking for it is what gives the tensor a gradient in this pass.
  Elements claim(TensorId tensor, Format format) {
    check_writable(tensor, format, Source::InPlace);
    tensors_[tensor.index].source = Source::InPlace;
    reducer_.mark_present(tensor);
    return place_of(tensor);
  }

  void push(TensorId tensor, ConstElements gradient, Stream stream) {
    check_writable(tensor, gradient.format, Source::Pushed);
    writers_.check_streams(channel_.backend());
    const TensorSpec& spec = model_[tensor];
    TensorProgress& progress = tensors_[tensor.index];
    model_.check_elements(tensor, gradient.count);
    if (progress.pushes == spec.contributions) {
      throw UsageError({"tensor ", quote(spec.name), " has had its ", spec.contributions,
                        " declared contributions in this pass; raise TensorSpec::contributions"});
    }
    if (gradient.count > 0) add_contribution(tensor, gradient, stream);
    progress.source = Source::Pushed;
    reducer_.mark_present(tensor);
    if (++progress.pushes < spec.contributions || !pushes_start_reductions_) return;
    complete(tensor);
    send_ready_blocks();
  }

  void done(UnitId unit) {
    check_not_done(unit);
    writers_.check_streams(channel_.backend());
    complete_unit(unit);
  }

  void finish() {
    writers_.check_streams(channel_.backend());
    for (UnitId unit = unit_is_done_.size(); unit-- > 0;) {
      if (!unit_is_done_[unit]) complete_unit(unit);
    }
  }

  /// Between passes. If the reducer has borrowed the last pass's gradients, enqueues their reduction into the shard.
  void stop_borrowing() {
    if (!reducer_.is_borrowing()) return;
    const bool is_in_shard = writes_into_shard();
    reducer_.stop_borrowing();
    is_borrowed_ = false;
    for (std::size_t block = blocks_.size(); block-- > 0;) {
      if (is_frozen(block)) continue;
      blocks_[block].slot = &pool_.take(block);  // at stage 1 the one that the pass wrote
      blocks_[block].slot->fence.hold(channel_.stream());
      // The reduction widens, so it cannot run in place.
      if (is_in_shard)
        channel_.backend().copy(whole(block).data, shard_slots_[block].data, whole(block).bytes(), channel_.stream());
      reduce_and_release(block);
    }
  }

 private:
  enum class Source : std::uint8_t { None, Zeroed, InPlace, Pushed };

  struct TensorProgress {
    Source source = Source::None;
    bool is_complete = false;
    std::uint32_t pushes = 0;
  };

  struct BlockProgress {
    std::size_t waiting_for = 0;  // tensors
    Slot* slot = nullptr;
  };

  [[nodiscard]] bool is_frozen(std::size_t block) const { return layout_.blocks()[block].kind.frozen; }

  [[nodiscard]] bool writes_into_shard() const { return is_borrowed_ && !shard_slots_.empty(); }

  void check_not_done(UnitId unit) const {
    model_.check_unit(unit);
    if (unit_is_done_[unit]) throw UsageError({"unit ", unit, " is already done in this pass"});
  }

  void check_writable(TensorId tensor, Format format, Source source) const {
    const TensorSpec& spec = model_[tensor];
    if (spec.frozen) throw UsageError({"tensor ", quote(spec.name), " is frozen, so it has no gradient"});
    check_not_done(spec.unit);
    check_format(spec, "gradient is", layout_.formats_of(spec).gradient, format);
    const Source other = source == Source::Pushed ? Source::InPlace : Source::Pushed;
    if (tensors_[tensor.index].source == other) {
      throw UsageError({"the gradient of ", quote(spec.name), " is both pushed and written in place in this pass"});
    }
  }

  [[nodiscard]] Elements whole(std::size_t block) const {
    const Block& layout = layout_.blocks()[block];
    return {blocks_[block].slot->data, layout.elements, layout.kind.formats.gradient};
  }

  [[nodiscard]] Elements place_of(TensorId tensor) const {
    const Placement& place = layout_.placement(tensor);
    if (place.elements == 0) return {.format = layout_.formats_of(model_[tensor]).gradient};
    return whole(place.block).slice(place.offset, place.elements);
  }

  // The block of each size class that is sent next can always have a slot, so sending never allocates or fails.
  Slot& slot_for(std::size_t block, UnitId unit) {
    if (blocks_[block].slot != nullptr) return *blocks_[block].slot;
    if (writes_into_shard()) return *(blocks_[block].slot = &shard_slots_[block]);
    std::size_t next = blocks_left_ - 1;
    while (is_frozen(next) || pool_.class_of(next) != pool_.class_of(block)) --next;
    const std::size_t reserved = next != block && blocks_[next].slot == nullptr ? 1 : 0;
    if (pool_.free_slots(block) <= reserved) {
      pool_.grow(block, {"the gradients of unit ", unit, " arrive while unit ", layout_.blocks()[next].first_unit,
                         " is not done and more units are open than buffers.open_units allows"});
    }
    return *(blocks_[block].slot = &pool_.take(block));
  }

  void add_contribution(TensorId tensor, ConstElements gradient, Stream stream) {
    Backend& backend = channel_.backend();
    const Fence& fence = slot_for(layout_.placement(tensor).block, model_[tensor].unit).fence;
    fence.hold(stream);
    backend.poll();
    if (tensors_[tensor.index].pushes == 0) {
      backend.copy(place_of(tensor).data, gradient.data, gradient.bytes(), stream);
    } else {
      backend.launch(kernels::Convert{.to = place_of(tensor), .from = gradient, .add = true}, stream);
    }
    fence.move_to(stream);
  }

  // Neighbours are zeroed together, padding included.
  void zero_unwritten(std::size_t block, std::span<const TensorId> candidates, Stream stream) {
    std::size_t begin = 0;
    std::size_t end = 0;
    const auto flush = [&] {
      const Elements run = whole(block).slice(begin, end - begin);
      if (run.count > 0) channel_.backend().zero(run.data, run.bytes(), stream);
    };
    for (const TensorId tensor : candidates) {
      const Placement& place = layout_.placement(tensor);
      Source& source = tensors_[tensor.index].source;
      if (place.elements == 0 || place.block != block || source != Source::None) continue;
      source = Source::Zeroed;
      if (place.offset != round_up(end, kGranule)) {
        flush();
        begin = place.offset;
      }
      end = place.offset + place.elements;
    }
    flush();
  }

  void complete(TensorId tensor) {
    const Placement& place = layout_.placement(tensor);
    if (place.elements == 0 || is_frozen(place.block)) return;
    if (!std::exchange(tensors_[tensor.index].is_complete, true)) --blocks_[place.block].waiting_for;
  }

  void complete_unit(UnitId unit) {
    unit_is_done_[unit] = true;
    for (const TensorId tensor : layout_.tensors_of(unit)) complete(tensor);
    send_ready_blocks();
  }

  void send_ready_blocks() {
    for (; blocks_left_ > 0 && blocks_[blocks_left_ - 1].waiting_for == 0; --blocks_left_) {
      if (!is_frozen(blocks_left_ - 1)) send(blocks_left_ - 1);
    }
  }

  void send(std::size_t block) {
    const Block& layout = layout_.blocks()[block];
    if (blocks_[block].slot != nullptr) writers_.extend(blocks_[block].slot->fence);
    const Slot& slot = slot_for(block, layout.first_unit);
    slot.fence.hold(channel_.stream());
    zero_unwritten(block, layout.tensors, channel_.stream());
    reduce_and_release(block);
  }

  void reduce_and_release(std::size_t block) {
    reducer_.add(block, whole(block));
    Slot& slot = *std::exchange(blocks_[block].slot, nullptr);
    slot.fence.move_to(channel_.stream());
    if (!writes_into_shard()) pool_.give_back(slot);
  }

  Channel& channel_;
  const Model& model_;
  const Layout& layout_;
  GradientReducer& reducer_;
  bool pushes_start_reductions_;
  SlotPool pool_;
  // By block, at stages 2 and 3. The pool cannot keep a whole pass for the update to borrow, but the shard can.
  std::deque<Slot> shard_slots_;
  std::vector<TensorProgress> tensors_;
  std::vector<BlockProgress> blocks_;
  std::vector<bool> unit_is_done_;
  StreamSet writers_;            // those that gradients were opened for in this pass
  std::size_t blocks_left_ = 0;  // those below this number are not sent yet
  bool is_borrowed_ = false;     // whether the update reads the latest pass's buffers
};

}  // namespace shardopt::detail
