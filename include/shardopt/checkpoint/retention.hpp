#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <system_error>
#include <vector>

#include <shardopt/checkpoint/run_folder.hpp>

namespace shardopt::detail {

/// Decides which of a run's checkpoints stay.
class RetentionPolicy {
 public:
  /// The newest `keep_last` stay. The parts of a model save independently, and can resume only from a step that all
  /// have, so with a `common_step`, all back to the checkpoint of that step stay too.
  RetentionPolicy(std::size_t keep_last, std::optional<std::uint64_t> common_step)
      : keep_count_(keep_last), common_step_(common_step) {}

  /// Call it for each checkpoint, newest first.
  bool should_keep(const Path& checkpoint) {
    Manifest manifest;
    try {
      manifest = Manifest::read(checkpoint);
    } catch (const CheckpointError&) {
      return true;  // another program or a later release may have written it
    }
    // A step that is not below a newer checkpoint's is from before a restart.
    if (keep_count_ == 0 && (!common_step_ || manifest.ledger.steps >= lowest_step_)) return false;
    if (!has_complete_files(checkpoint, manifest)) return keep_count_ > 0;
    if (keep_count_ > 0) --keep_count_;
    lowest_step_ = std::min(lowest_step_, manifest.ledger.steps);
    if (common_step_ && manifest.ledger.steps <= *common_step_) common_step_.reset();
    return true;
  }

 private:
  static bool has_complete_files(const Path& checkpoint, const Manifest& manifest) {
    return std::all_of(manifest.files.begin(), manifest.files.end(), [&](const auto& file) {
      std::error_code error;
      return std::filesystem::file_size(checkpoint / file.first, error) == file.second.bytes && !error;
    });
  }

  std::size_t keep_count_;
  std::optional<std::uint64_t> common_step_;  // until its checkpoint is found
  std::uint64_t lowest_step_ = UINT64_MAX;
};

/// The save has succeeded by now, so a failure is logged and not thrown.
inline void prune_checkpoints(const Path& run, RetentionPolicy policy) noexcept {
  run_and_log_failure({"cannot apply keep_last"}, [&] {
    std::vector<Path> checkpoints = list_checkpoints(run);
    std::reverse(checkpoints.begin(), checkpoints.end());
    for (const Path& checkpoint : checkpoints) {
      run_and_log_failure({"keep_last did not remove ", checkpoint.native()}, [&] {
        if (policy.should_keep(checkpoint) || std::filesystem::is_symlink(checkpoint)) return;
        rename_file(checkpoint / Manifest::kFileName, checkpoint / kIncompleteMarker);
        sync_folder(checkpoint);
        remove_if_incomplete(checkpoint);
      });
    }
  });
}

}  // namespace shardopt::detail
