#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include <shardopt/core/errors.hpp>
#include <shardopt/core/sizes.hpp>
#include <shardopt/partition/model.hpp>
#include <shardopt/policy/precision.hpp>

namespace shardopt {

/// Tensors can share a buffer only if they agree in all of this.
struct BlockKind {
  Formats formats;
  bool frozen = false;
  bool resident = false;
  bool operator==(const BlockKind&) const = default;
};

/// A flat buffer with the tensors of one kind from one large unit, or from several small neighbours.
struct Block {
  BlockKind kind;
  UnitId first_unit = 0;
  std::size_t elements = 0;  ///< with padding: a whole number of granules for each rank
  std::size_t first_bucket = 0;
  std::size_t end_bucket = 0;
  std::vector<TensorId> tensors{};  ///< in the order of their offsets
};

/// The part of a block that one collective moves. It is cut into one equal shard per rank.
struct Bucket {
  std::size_t block = 0;
  std::size_t offset = 0;  ///< in the block
  std::size_t elements = 0;
  std::size_t shard_offset = 0;  ///< in a buffer that holds one rank's shards of the block, end to end
  std::size_t shard_elements = 0;
};

struct Placement {
  std::size_t block = 0;
  std::size_t offset = 0;  ///< in the block
  std::size_t elements = 0;
};

/// The elements of one tensor that lie in one shard.
struct OwnedRange {
  TensorId tensor;
  std::size_t first = 0;  ///< in the tensor
  std::size_t count = 0;
  std::size_t offset = 0;  ///< in the shard
};

struct LayoutOptions {
  std::size_t ranks = 1;
  Formats formats{};
  std::optional<std::size_t> bucket_elements{};
  bool is_offloaded = false;
  std::size_t replicas = 1;          ///< each shard can be cut into this many runs of whole granules
  bool prefers_few_buckets = false;  ///< where they cost launches, and neither overlap work nor save memory
};

/// Says where every element lives and which rank owns it. All offset and padding arithmetic is here.
///
/// Blocks are numbered in the order in which a forward pass first needs them. Empty tensors lie in no block.
class Layout {
 public:
  static constexpr std::size_t kMaxRanks = std::size_t{1} << 20;
  static constexpr std::size_t kMaxBuckets = std::size_t{1} << 24;

  Layout(const Model& model, const LayoutOptions& options)
      : ranks_(checked_ranks(options.ranks)),
        row_(kGranule * checked_ranks(ranks_ * checked_ranks(options.replicas))),
        bucket_elements_(choose_bucket_elements(model, options)),
        formats_(options.formats),
        placements_(model.tensors().size()),
        unit_tensors_(model.unit_count()),
        unit_blocks_(model.unit_count()) {
    for (std::size_t index = 0; index < placements_.size(); ++index) {
      unit_tensors_[model.tensors()[index].unit].push_back({index});
    }
    std::vector<std::size_t> open_blocks;
    for (UnitId unit = 0; unit < model.unit_count(); ++unit) place_unit(model, unit, open_blocks);
    for (std::size_t block = 0; block < blocks_.size(); ++block) cut_into_buckets(block);
  }

  [[nodiscard]] std::size_t ranks() const { return ranks_; }
  [[nodiscard]] std::size_t bucket_elements() const { return bucket_elements_; }
  [[nodiscard]] std::size_t tensor_count() const { return placements_.size(); }
  [[nodiscard]] std::span<const Block> blocks() const { return blocks_; }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  [[nodiscard]] const Block& block_of(std::size_t bucket) const { return blocks_[buckets_[bucket].block]; }
  [[nodiscard]] const Placement& placement(TensorId tensor) const { return placements_[tensor.index]; }
  [[nodiscard]] std::span<const TensorId> tensors_of(UnitId unit) const { return unit_tensors_[unit]; }
  /// At most one block of each kind.
  [[nodiscard]] std::span<const std::size_t> blocks_of(UnitId unit) const { return unit_blocks_[unit]; }

  [[nodiscard]] Formats formats_of(const TensorSpec& spec) const {
    if (spec.keep_fp32) return {};
    return spec.frozen ? Formats{formats_.weight, formats_.gradient} : formats_;
  }

  /// Where `rank`'s shard of a bucket starts in the block.
  [[nodiscard]] std::size_t shard_start(std::size_t bucket, std::size_t rank) const {
    return buckets_[bucket].offset + rank * buckets_[bucket].shard_elements;
  }

  /// The bucket that holds element `index` of a tensor.
  [[nodiscard]] std::size_t bucket_at(TensorId tensor, std::size_t index) const {
    const Placement& place = placement(tensor);
    return blocks_[place.block].first_bucket + (place.offset + index) / bucket_elements_;
  }

  /// Calls `visit(bucket)` for each bucket that holds some of the elements [first, end) of a tensor.
  template <class Visitor>
  void for_each_bucket(TensorId tensor, std::size_t first, std::size_t end, const Visitor& visit) const {
    if (first == end) return;
    for (std::size_t bucket = bucket_at(tensor, first); bucket <= bucket_at(tensor, end - 1); ++bucket) visit(bucket);
  }

  [[nodiscard]] std::size_t owner_of(TensorId tensor, std::size_t index) const {
    const Bucket& bucket = buckets_[bucket_at(tensor, index)];
    return (placement(tensor).offset + index - bucket.offset) / bucket.shard_elements;
  }

  /// What `rank` owns, within one bucket, of the elements [first, end) of a tensor. The count may be 0.
  [[nodiscard]] OwnedRange owned(std::size_t bucket, std::size_t rank, TensorId tensor, std::size_t first,
                                 std::size_t end) const {
    const std::size_t origin = placement(tensor).offset;
    const std::size_t start = shard_start(bucket, rank);
    const std::size_t low = std::max(origin + first, start);
    const std::size_t high = std::min(origin + end, start + buckets_[bucket].shard_elements);
    if (low >= high) return {.tensor = tensor};
    return {.tensor = tensor, .first = low - origin, .count = high - low, .offset = low - start};
  }

  /// Everything but padding in `rank`'s shard of a bucket, in order.
  [[nodiscard]] std::vector<OwnedRange> owned(std::size_t bucket, std::size_t rank) const {
    const std::vector<TensorId>& tensors = block_of(bucket).tensors;
    const std::size_t start = shard_start(bucket, rank);
    auto tensor = std::partition_point(tensors.begin(), tensors.end(), [&](TensorId candidate) {
      return placement(candidate).offset + placement(candidate).elements <= start;
    });
    std::vector<OwnedRange> ranges;
    for (; tensor != tensors.end(); ++tensor) {
      const OwnedRange range = owned(bucket, rank, *tensor, 0, placement(*tensor).elements);
      if (range.count == 0) break;
      ranges.push_back(range);
    }
    return ranges;
  }

 private:
  // A small model still gets enough buckets to overlap work and to shard its buffers, but none so small that the
  // latency of a collective outweighs its bytes.
  static constexpr std::size_t kDefaultBucketCount = 16;
  static constexpr std::size_t kMinDefaultBucket = std::size_t{1} << 16;
  // A shard of this size stays in a CPU's cache from its update to its gather, and keeps a GPU busy.
  static constexpr std::size_t kMaxDefaultShard = std::size_t{1} << 21;
  static constexpr std::size_t kMaxDefaultBucket = std::size_t{1} << 25;
  // An H100 updates this many elements in about a millisecond, and `initialize` holds them in host memory.
  static constexpr std::size_t kFewBucketsElements = std::size_t{1} << 27;

  static std::size_t checked_ranks(std::size_t ranks) {
    if (ranks >= 1 && ranks <= kMaxRanks) return ranks;
    throw ConfigError(
        {"the number of ranks is ", static_cast<std::ptrdiff_t>(ranks), ", but must be from 1 to ", kMaxRanks});
  }

  [[nodiscard]] std::size_t choose_bucket_elements(const Model& model, const LayoutOptions& options) const {
    // A rank that is alone with its state has nothing to overlap, so it gains from few launches.
    const std::size_t largest = options.ranks == 1 && !options.is_offloaded
                                    ? kMaxDefaultBucket
                                    : std::min(kMaxDefaultShard * options.ranks, kMaxDefaultBucket);
    const std::size_t wanted = options.bucket_elements.value_or(
        options.prefers_few_buckets
            ? kFewBucketsElements
            : std::clamp(model.total_elements() / kDefaultBucketCount, kMinDefaultBucket, largest));
    if (wanted == 0) throw ConfigError({"bucket_elements is 0; leave it unset to have it chosen"});

    const std::size_t chosen = std::max(row_, std::min(wanted, Model::kMaxElements) / row_ * row_);
    if (model.total_elements() / chosen > kMaxBuckets) {
      throw ConfigError({"bucket_elements is ", wanted, ", which makes more than ", kMaxBuckets, " buckets"});
    }
    return chosen;
  }

  void place_unit(const Model& model, UnitId unit, std::vector<std::size_t>& open_blocks) {
    std::vector<Block> parts;  // the unit's tensors, by kind
    for (const TensorId tensor : unit_tensors_[unit]) {
      if (model.elements(tensor) == 0) continue;
      const BlockKind kind{formats_of(model[tensor]), model[tensor].frozen, model.is_resident(unit)};
      auto part = std::find_if(parts.begin(), parts.end(), [&](const Block& other) { return other.kind == kind; });
      Block& home = part != parts.end() ? *part : parts.emplace_back(Block{.kind = kind, .first_unit = unit});
      home.tensors.push_back(tensor);
      home.elements += detail::round_up(model.elements(tensor), kGranule);
    }
    for (const Block& part : parts) {
      const std::size_t index = block_with_room_for(part, open_blocks);
      Block& block = blocks_[index];
      unit_blocks_[unit].push_back(index);
      for (const TensorId tensor : part.tensors) {
        placements_[tensor.index] = {.block = index, .offset = block.elements, .elements = model.elements(tensor)};
        block.tensors.push_back(tensor);
        block.elements += detail::round_up(model.elements(tensor), kGranule);
      }
    }
  }

  // `open_blocks` holds the newest block of each kind. Units share one only while it stays within a bucket.
  std::size_t block_with_room_for(const Block& part, std::vector<std::size_t>& open_blocks) {
    const auto open = std::find_if(open_blocks.begin(), open_blocks.end(),
                                   [&](std::size_t block) { return blocks_[block].kind == part.kind; });
    if (open != open_blocks.end()) {
      if (blocks_[*open].elements + part.elements <= bucket_elements_) return *open;
      open_blocks.erase(open);
    }
    open_blocks.push_back(blocks_.size());
    blocks_.push_back({.kind = part.kind, .first_unit = part.first_unit});
    return open_blocks.back();
  }

  void cut_into_buckets(std::size_t index) {
    Block& block = blocks_[index];
    block.elements = detail::round_up(block.elements, row_);
    block.first_bucket = buckets_.size();
    for (std::size_t offset = 0; offset < block.elements; offset += bucket_elements_) {
      const std::size_t elements = std::min(bucket_elements_, block.elements - offset);
      buckets_.push_back({.block = index,
                          .offset = offset,
                          .elements = elements,
                          .shard_offset = offset / ranks_,
                          .shard_elements = elements / ranks_});
    }
    block.end_bucket = buckets_.size();
  }

  std::size_t ranks_;
  std::size_t row_;  // every bucket is a multiple of this
  std::size_t bucket_elements_;
  Formats formats_;
  std::vector<Placement> placements_;
  std::vector<std::vector<TensorId>> unit_tensors_;
  std::vector<std::vector<std::size_t>> unit_blocks_;
  std::vector<Block> blocks_;
  std::vector<Bucket> buckets_;
};

}  // namespace shardopt
