#pragma once

// In a load's first pass, a rank normally reads the blocks that hold its own elements. In two cases, the ranks that
// see the same files instead read one stripe each, so that they cover all of the loaded elements once:
// - They load a checkpoint in ranges smaller than a checksummed block, so several would read each block.
// - They load different copies of a published model, which has no checksums to compare.
// The second pass then reads only the pages that it needs, and an element checksum ties it to the first.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include <shardopt/checkpoint/archive.hpp>
#include <shardopt/engine/consensus.hpp>

namespace shardopt::detail {

class StripedVerification {
 public:
  /// Collective. `own_ranges` locates this rank's elements.
  StripedVerification(Consensus& consensus, const Archive& archive, std::span<const Excerpt> own_ranges)
      : consensus_(consensus) {
    RankInfo local{.file_identity = archive.get_file_identity()};
    for (const Excerpt& file : own_ranges) {
      for (const std::size_t start : file.blocks())
        local.block_bytes += std::min(kBlockBytes, file.record.bytes - start);
      for (const ElementRun& run : file.runs) local.element_bytes += run.bytes.end - run.bytes.begin;
    }
    ranks_ = consensus.gather(local);
    Stripe stripe{.index = 0, .count = 0};
    std::size_t block_bytes = 0, element_bytes = 0;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (rank == consensus.rank()) stripe.index = stripe.count;
      if (ranks_[rank].file_identity == local.file_identity) ++stripe.count;
      block_bytes += ranks_[rank].block_bytes;
      element_bytes += ranks_[rank].element_bytes;
    }
    const bool has_one_copy = stripe.count == ranks_.size();
    const bool has_read_amplification = block_bytes > element_bytes + element_bytes / 5;
    if (archive.is_checkpoint() ? has_one_copy && has_read_amplification : !has_one_copy) stripe_ = stripe;
  }

  /// This rank's stripe. Either all ranks have one, or none has.
  [[nodiscard]] const std::optional<Stripe>& get_stripe() const { return stripe_; }

  /// Collective, after the first pass. `checksum` is that of this rank's stripe.
  void compare_copies(const Path& path, std::uint64_t checksum) {
    const std::vector<std::uint64_t> checksums = consensus_.gather(checksum);
    std::map<std::uint64_t, std::uint64_t> totals;  // by file identity
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) totals[ranks_[rank].file_identity] += checksums[rank];
    verified_checksum_ = totals[ranks_[0].file_identity];
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (totals[ranks_[rank].file_identity] == verified_checksum_) continue;
      throw MismatchError({"ranks load different checkpoints or models: the copies of ", path.string(),
                           " on ranks 0 and ", rank, " have different values"});
    }
  }

  /// Collective, after the second pass. `checksum` is that of the elements that this rank has loaded.
  void compare_passes(const Path& path, std::uint64_t checksum, std::size_t shard_count) const {
    const std::vector<std::uint64_t> checksums = consensus_.gather(checksum);
    for (std::size_t first_rank = 0; first_rank < checksums.size(); first_rank += shard_count) {
      const auto replica = std::span(checksums).subspan(first_rank, shard_count);
      if (std::accumulate(replica.begin(), replica.end(), std::uint64_t{0}) != verified_checksum_)
        throw CheckpointError({path.string(), " changed while it was read"});
    }
  }

 private:
  struct RankInfo {
    std::uint64_t file_identity = 0;
    std::size_t block_bytes = 0, element_bytes = 0;
  };

  Consensus& consensus_;
  std::vector<RankInfo> ranks_;
  std::optional<Stripe> stripe_;
  std::uint64_t verified_checksum_ = 0;
};

}  // namespace shardopt::detail
