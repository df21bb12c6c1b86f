#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include <shardopt/engine/engine.hpp>
#include <shardopt/engine/shard_porter.hpp>
#include <shardopt/engine/state_store.hpp>
#include <shardopt/engine/weight_store.hpp>

namespace shardopt::detail {

using ByteSink = std::function<void(std::span<const std::byte>)>;

/// Moves state between the user's host memory and the shards, a bucket at a time.
class StateAccess {
 public:
  StateAccess(Channel& channel, const Model& model, const StoragePlan& plan, const StateStore& states,
              WeightStore& weights)
      : channel_(channel), model_(model), plan_(plan), layout_(plan.layout), states_(states), weights_(weights) {}

  void initialize(const Initializer& fill) {
    for (std::size_t bucket = 0; bucket < layout_.buckets().size(); ++bucket) {
      std::vector<float> shard(layout_.buckets()[bucket].shard_elements);
      fill_shard(fill, bucket, channel_.rank(), shard);
      unify(bucket, shard);
      store(bucket, Field::Master, 0, view(shard));
    }
  }

  /// Collective.
  void initialize_from_rank_zero(const Initializer& fill, kernels::ExactSum* scratch_squares) {
    Backend* const replicas = channel_.backend().replicas();
    const bool is_first_replica = replicas == nullptr || replicas->rank() == 0;
    const bool scatters = is_first_replica && layout_.ranks() > 1;
    const Buffer send(channel_.backend(), scatters ? plan_.receive_bytes : 0, Placing::Device, "the initial weights");
    send.zero();
    for (std::size_t bucket = 0; bucket < layout_.buckets().size(); ++bucket) {
      const std::size_t count = layout_.buckets()[bucket].shard_elements;
      const std::size_t filled_shards = is_first_replica && channel_.rank() == 0 ? layout_.ranks() : 0;
      std::vector<float> values(std::max(filled_shards * count, count));
      for (std::size_t rank = 0; rank < filled_shards; ++rank)
        fill_shard(fill, bucket, rank, std::span(values).subspan(rank * count, count));
      const Label label = channel_.next_label(Purpose::StateAccess, 0, bucket);
      if (scatters) scatter_from_rank_zero(label, send, count, values, scratch_squares);
      values.resize(count);
      if (replicas != nullptr) {
        std::vector<float> all(replicas->size() * count);
        replicas->all_gather_host(
            {label, view(values).data, reinterpret_cast<std::byte*>(all.data()), view(values).bytes()});
        values = std::move(all);
      }
      store(bucket, Field::Master, 0, view(values).slice(0, count));
    }
  }

  /// Gives `sink` this rank's elements of a field, in the order of the layout and without padding. Field 0 is the
  /// masters, or a frozen tensor's weights; the moments follow.
  void export_field(std::size_t field, const ByteSink& sink) {
    for (std::size_t bucket = 0; bucket < layout_.buckets().size(); ++bucket) {
      if (field > 0 && layout_.block_of(bucket).kind.frozen) continue;
      const Spot shard = locate_saved(bucket, field);
      const Format format = layout_.block_of(bucket).kind.frozen ? shard.format : Format::Fp32;
      const std::size_t elements = layout_.buckets()[bucket].shard_elements;
      // Small tensors share a window, as each fetch may be a trip to a device or a disk.
      std::size_t window_start = 0;
      ConstElements window;
      for (const OwnedRange& range : layout_.owned(bucket, channel_.rank())) {
        for (std::size_t at = range.offset, end = at + range.count; at < end;) {
          if (at >= window_start + window.count) {
            window_start = at / ShardPorter::kWindow * ShardPorter::kWindow;
            window = porter_.fetch(shard.from(window_start), std::min(ShardPorter::kWindow, elements - window_start),
                                   format);
          }
          const ConstElements piece = window.slice(at - window_start, std::min(end, window_start + window.count) - at);
          sink({piece.data, piece.bytes()});
          at += piece.count;
        }
      }
    }
  }

  /// Sets elements of such a field that lie in one shard of this rank's.
  void import_range(std::size_t field, TensorId tensor, std::size_t first, ConstElements values) {
    const std::size_t bucket = layout_.bucket_at(tensor, first);
    const std::size_t offset = layout_.owned(bucket, channel_.rank(), tensor, first, first + values.count).offset;
    if (field == 0) return store(bucket, Field::Master, offset, values);
    porter_.upload(values, locate_saved(bucket, field).from(offset));
  }

  void check(const FieldRange& range) const {
    const TensorSpec& spec = model_[range.tensor];
    const std::size_t elements = model_.elements(range.tensor);
    if (range.first > elements || range.count > elements - range.first) {
      throw UsageError({range.count, " elements from ", range.first, " on do not fit in ", quote(spec.name),
                        ", which has ", elements});
    }
    if (spec.frozen && range.field != Field::Master) {
      throw UsageError({"tensor ", quote(spec.name), " is frozen, so it has no gradient or moments"});
    }
    if (range.field >= Field::FirstMoment && moment_index(range.field) >= plan_.sharding.moments) {
      throw UsageError({"the rule keeps only ", plan_.sharding.moments, " moments"});
    }
  }

  /// Refuses values that would turn the weights into NaN without any step being skipped.
  void check_values(const FieldRange& range, std::span<const float> values) const {
    if (range.field == Field::Master && layout_.formats_of(model_[range.tensor]).weight == Format::Fp16)
      check_fp16_range(range, values);
    if (model_[range.tensor].frozen || range.field == Field::Gradient) return;
    if (range.field != Field::SecondMoment && count_not_finite(view(values)) == 0) return;
    const auto bad = std::find_if(values.begin(), values.end(), [&](float value) {
      return (bits_of(value) & kExponentMask) == kExponentMask || (range.field == Field::SecondMoment && value < 0);
    });
    if (bad == values.end()) return;
    throw UsageError({"element ", range.first + static_cast<std::size_t>(bad - values.begin()), " of ",
                      quote(model_[range.tensor].name), " cannot be set to ", *bad});
  }

  /// Collective. Every rank gets the values, divided by `scale`.
  void read(const FieldRange& range, double scale, std::span<float> values) {
    for_each_bucket(range, [&](std::size_t bucket) {
      const OwnedRange own = owned(range, bucket, channel_.rank());
      std::vector<float> mine(own.count);
      porter_.download(locate(bucket, range.field).from(own.offset), mine);
      share(range, bucket, std::move(mine), [&](const OwnedRange& theirs, std::span<const float> piece) {
        float* const place = &values[theirs.first - range.first];
        if (scale == 1) return static_cast<void>(std::copy(piece.begin(), piece.end(), place));
        std::transform(piece.begin(), piece.end(), place,
                       [&](float value) { return static_cast<float>(value / scale); });
      });
    });
  }

  /// Collective. Each element gets its owner's value, times `scale`.
  void write(const FieldRange& range, double scale, std::span<const float> values) {
    for_each_bucket(range, [&](std::size_t bucket) {
      const OwnedRange own = owned(range, bucket, channel_.rank());
      const std::span<const float> given = values.subspan(own.count > 0 ? own.first - range.first : 0, own.count);
      std::vector<float> mine(given.begin(), given.end());
      if (scale != 1) {
        for (float& value : mine) value = static_cast<float>(value * scale);
      }
      unify(bucket, mine);
      store(bucket, range.field, own.offset, view(mine));
      if (range.field != Field::Master || !weights_.is_replicated(bucket)) return;
      // Only the range travels: refreshing the bucket would make writing many small tensors quadratic.
      const Placement& place = layout_.placement(range.tensor);
      share(range, bucket, std::move(mine), [&](const OwnedRange& theirs, std::span<const float> piece) {
        porter_.upload(view(piece),
                       weights_at(bucket, plan_.weights.parts.offsets[place.block]).from(place.offset + theirs.first));
      });
    });
  }

 private:
  static std::size_t moment_index(Field field) { return field == Field::FirstMoment ? 0 : 1; }

  void check_fp16_range(const FieldRange& range, std::span<const float> values) const {
    constexpr std::uint32_t kFirstOverflow = bits_of(65520.0F);  // halfway from the largest fp16 to 2^16
    const auto overflow = std::find_if(values.begin(), values.end(), [](float value) {
      const std::uint32_t magnitude = bits_of(value) & ~kSignMask;
      return magnitude >= kFirstOverflow && magnitude < kExponentMask;
    });
    if (overflow == values.end()) return;
    throw UsageError({"element ", range.first + static_cast<std::size_t>(overflow - values.begin()), " of ",
                      quote(model_[range.tensor].name), " cannot be set to ", *overflow,
                      ", which is too large for fp16; use bf16, or set keep_fp32 for it"});
  }

  [[nodiscard]] OwnedRange owned(const FieldRange& range, std::size_t bucket, std::size_t rank) const {
    return layout_.owned(bucket, rank, range.tensor, range.first, range.first + range.count);
  }

  template <class Visitor>
  void for_each_bucket(const FieldRange& range, const Visitor& visit) {
    for (const std::size_t fact :
         {range.tensor.index, static_cast<std::size_t>(range.field), range.first, range.count}) {
      channel_.note(fact);
    }
    layout_.for_each_bucket(range.tensor, range.first, range.first + range.count, visit);
  }

  void fill_shard(const Initializer& fill, std::size_t bucket, std::size_t rank, std::span<float> shard) const {
    for (const OwnedRange& range : layout_.owned(bucket, rank)) {
      const std::span<float> values = shard.subspan(range.offset, range.count);
      fill(range.tensor, range.first, values);
      check_values({range.tensor, Field::Master, range.first, range.count}, values);
    }
  }

  // Rank 0's `values` are `count` for each rank, and each rank's first `count` become its own. A communicator has no
  // scatter, so this is an exchange of which only rank 0's pieces are kept.
  void scatter_from_rank_zero(const Label& label, const Buffer& send, std::size_t count, std::span<float> values,
                              kernels::ExactSum* scratch_squares) {
    Backend& backend = channel_.backend();
    const std::size_t bytes = count * sizeof(float);
    if (channel_.rank() == 0) channel_.copy_and_wait(send.at(), values.data(), values.size_bytes());
    // Only a kernel can read the pieces. It may write a piece of the receive buffer that nothing reads.
    auto* const received = reinterpret_cast<float*>(channel_.scratch() + bytes);
    backend.launch(kernels::Reduce{.slices = {states_.slice_of_everything(), 1, count},
                                   .pieces = backend.exchange({label, send.at(), channel_.scratch(), bytes}),
                                   .piece_count = 1,
                                   .shard = received,
                                   .squares = scratch_squares},
                   channel_.stream());
    backend.release();
    channel_.copy_and_wait(values.data(), received, bytes);
  }

  // Each replica owns a part of the values, so that all end up with the same.
  void unify(std::size_t bucket, std::vector<float>& values) {
    Backend* const replicas = channel_.backend().replicas();
    if (replicas == nullptr) return;
    const std::size_t count = values.size();
    const std::size_t part = divide_up(count + 1, replicas->size());
    values.resize(part * replicas->size());
    auto* const all = reinterpret_cast<std::byte*>(values.data());
    replicas->all_gather_host({channel_.next_label(Purpose::StateAccess, 0, bucket),
                               all + replicas->rank() * part * sizeof(float), all, part * sizeof(float)});
    values.resize(count);
  }

  // Shows every rank each rank's part of the range in this bucket.
  template <class Visitor>
  void share(const FieldRange& range, std::size_t bucket, std::vector<float> mine, const Visitor& visit) {
    std::size_t widest = 0;
    for (std::size_t rank = 0; rank < layout_.ranks(); ++rank)
      widest = std::max(widest, owned(range, bucket, rank).count);
    mine.resize(widest);
    std::vector<float> all(widest * layout_.ranks());
    channel_.backend().all_gather_host({.label = channel_.next_label(Purpose::StateAccess, range.tensor.index, bucket),
                                        .send = reinterpret_cast<const std::byte*>(mine.data()),
                                        .receive = reinterpret_cast<std::byte*>(all.data()),
                                        .bytes = widest * sizeof(float)});
    for (std::size_t rank = 0; rank < layout_.ranks(); ++rank) {
      const OwnedRange theirs = owned(range, bucket, rank);
      if (theirs.count > 0) visit(theirs, std::span<const float>(&all[rank * widest], theirs.count));
    }
  }

  [[nodiscard]] Spot weights_at(std::size_t bucket, std::size_t offset) const {
    const Formats& formats = layout_.block_of(bucket).kind.formats;
    return {{&weights_.home(bucket), offset}, formats.weight, formats.splits_masters};
  }

  [[nodiscard]] Spot locate_weights(std::size_t bucket) const {
    return weights_at(bucket, weights_.visit(bucket).offset);
  }

  [[nodiscard]] StateRuns runs_of(std::size_t bucket) const {
    return plan_.sharding.state_runs(layout_.block_of(bucket));
  }

  // `start` is in bytes per element, as StateRuns has it.
  [[nodiscard]] HomeAddress state_at(std::size_t bucket, std::size_t start) const {
    return {&states_.state(), plan_.state.parts.offsets[bucket] + start * layout_.buckets()[bucket].shard_elements};
  }

  // This rank's shard of a field. Weights stand in for masters that are not kept.
  [[nodiscard]] Spot locate(std::size_t bucket, Field field) const {
    if (field == Field::Gradient) return {{&states_.gradients(), plan_.gradients.parts.offsets[bucket]}};
    if (field != Field::Master) return locate_moment(bucket, moment_index(field));
    const Formats& formats = layout_.block_of(bucket).kind.formats;
    Spot masters = runs_of(bucket).masters > 0 ? Spot{state_at(bucket, 0), formats.master(), formats.splits_masters}
                                               : locate_weights(bucket);
    if (masters.is_split) masters.lower_halves = state_at(bucket, runs_of(bucket).masters);
    return masters;
  }

  [[nodiscard]] Spot locate_saved(std::size_t bucket, std::size_t field) const {
    return field == 0 ? locate(bucket, Field::Master) : locate_moment(bucket, field - 1);
  }

  [[nodiscard]] Spot locate_moment(std::size_t bucket, std::size_t moment) const {
    return {state_at(bucket, runs_of(bucket).before_moment(moment)), layout_.block_of(bucket).kind.formats.moment};
  }

  static ConstElements view(std::span<const float> values) { return elements_of(values.data(), values.size()); }

  void store(std::size_t bucket, Field field, std::size_t offset, ConstElements values) {
    porter_.upload(values, locate(bucket, field).from(offset));
    if (field == Field::Master && runs_of(bucket).masters > 0)
      porter_.upload(values, locate_weights(bucket).from(offset));
  }

  Channel& channel_;
  const Model& model_;
  const StoragePlan& plan_;
  const Layout& layout_;
  const StateStore& states_;
  WeightStore& weights_;
  ShardPorter porter_;
};

}  // namespace shardopt::detail
