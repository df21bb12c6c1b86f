#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <shardopt/checkpoint/buffers.hpp>
#include <shardopt/checkpoint/directory_locks.hpp>
#include <shardopt/checkpoint/heartbeat.hpp>
#include <shardopt/checkpoint/metadata.hpp>
#include <shardopt/checkpoint/retention.hpp>
#include <shardopt/checkpoint/shard_writer.hpp>
#include <shardopt/comm/deadline.hpp>

namespace shardopt {

struct SaveOptions {
  Json metadata{};                         ///< this rank's own, such as its data position and random state
  std::optional<std::size_t> keep_last{};  ///< removes the run's older checkpoints, once this one is published
  std::chrono::milliseconds deadline = kDefaultDeadline;  ///< for the other ranks' files to appear
};

namespace detail {

inline constexpr const char* kRunLockName = ".shardopt.lock";

/// The first replica writes for all.
inline bool is_checkpoint_writer(const Parts& parts) { return parts.consensus.rank() == parts.channel.rank(); }

/// Creates the directory `run`, and locks it against other processes until the optimizer is destroyed.
inline void lock_run_directory(Parts& parts, const Path& run) {
  // Each lock holds a descriptor, and a program may save to a new directory every time.
  constexpr std::size_t kMaxLockCount = 16;
  if (run.empty()) throw CheckpointError({"the path of the run's directory is empty"});
  if (is_present(run / Manifest::kFileName)) {
    throw CheckpointError(
        {run.string(), " is a checkpoint itself, which would hide any saved inside it; save to another folder"});
  }
  create_folders(run);
  const Path directory = std::filesystem::canonical(run);
  auto& locks = parts.directory_locks;
  const auto found = std::find_if(locks.begin(), locks.end(),
                                  [&](const auto& lock) { return lock->get_path().parent_path() == directory; });
  if (found != locks.end()) {
    std::rotate(found, found + 1, locks.end());
    return locks.back()->acquire();
  }
  auto lock = std::make_shared<LockFile>(directory / kRunLockName, LockFile::Owner::Process);
  check_rename_support(directory);
  if (locks.size() == kMaxLockCount) locks.erase(locks.begin());
  locks.push_back(std::move(lock));
}

[[noreturn]] inline void throw_not_visible(const Path& path) {
  throw CheckpointError({path.string(), " did not appear; all ranks must see the same folder"});
}

/// Collective. Waits until every rank with `is_writer` sees a file that rank 0 has created.
inline void wait_until_visible(Parts& parts, const Path& path, std::chrono::milliseconds timeout, bool is_writer) {
  // By default, NFS caches a failed lookup for up to 60 s. A longer wait would only delay the error for a wrong path.
  timeout = std::min<std::chrono::milliseconds>(timeout, std::chrono::seconds(70));
  const auto wait = [&] {
    if (is_writer && !wait_until_present(path, [&](auto elapsed) { return elapsed > timeout; }))
      throw_not_visible(path);
  };
  wait_for_all_ranks(parts.consensus, std::async(std::launch::async, wait), kDefaultDeadline);
}

/// One save, from the ranks' agreement on its folder to its publication by rank 0.
class SaveJob {
 public:
  /// Collective.
  SaveJob(Parts& parts, const Path& run, const SaveOptions& options)
      : decisions_(parts.verdict),
        rank_(parts.consensus.rank()),
        is_writer_(is_checkpoint_writer(parts)),
        is_publisher_(parts.consensus.rank() == 0),
        timeout_(options.deadline) {
    if (parts.checkpoint_hooks.before_save) parts.checkpoint_hooks.before_save();
    std::optional<BufferSet> buffers;
    parts.consensus.together<UsageError>([&] {
      parts.check_between_steps("saving");
      parts.check_initialized("saving");
      if (parts.snapshot.use_count() > 1) throw UsageError({"an earlier save is pending; wait for it first"});
      if (options.keep_last == 0) throw UsageError({"keep_last is 0, which would remove this checkpoint too"});
      checked_deadline(options.deadline);
      metadata_ = encode_metadata(options.metadata);
      buffers.emplace(parts);
    });
    parts.consensus.check_equal(buffers->compute_hash(), "the model's buffers have different names, shapes or dtypes");
    if (options.keep_last) {
      const bool has_other_parts = parts.backend->verdict() != nullptr;
      retention_.emplace(*options.keep_last,
                         has_other_parts ? std::optional(parts.verdict.get_common_saved_step()) : std::nullopt);
    }
    // The manifest needs short metadata itself, and of a file only its checksum.
    const std::vector<std::size_t> metadata_sizes = parts.consensus.gather(metadata_.size());
    const std::vector<std::string> summaries =
        parts.consensus.gather_text(has_metadata_file() ? checksum_of(metadata_) : metadata_);
    manifest_ = describe_state(parts);
    std::string name;
    parts.consensus.together<CheckpointError>([&] {
      writer_.emplace(parts, manifest_, is_publisher_ ? buffers->export_buffers(manifest_) : std::vector<std::byte>());
      if (!is_publisher_) return;
      record_metadata(metadata_sizes, summaries);
      lock_run_directory(parts, run);
      writer_lock_.emplace(run);
      name = begin_checkpoint(run, manifest_.ledger.steps).filename();
    });
    folder_ = run / parts.consensus.gather_text(name)[0];
    absolute_folder_ = std::filesystem::absolute(folder_);
    try {
      wait_until_visible(parts, absolute_folder_ / kIncompleteMarker, timeout_, is_writer_ || has_metadata_file());
    } catch (...) {
      clean_up();
      throw;
    }
  }

  [[nodiscard]] const Path& folder() const { return folder_; }
  [[nodiscard]] const ShardWriter& writer() const { return *writer_; }

  /// Collective. See `wait_for_all_ranks`.
  void wait_for(Consensus& consensus, const std::shared_future<void>& work) const {
    wait_for_all_ranks(consensus, work, std::max(timeout_, kDefaultDeadline));
  }

  [[nodiscard]] std::deque<File> write(const ShardWriter::Source& source) {
    std::deque<File> files = is_writer_ ? writer_->write(absolute_folder_, source) : std::deque<File>();
    if (has_metadata_file()) {
      files.emplace_back(create_file(absolute_folder_ / (Manifest::get_metadata_file_name(rank_) + kPartialSuffix)))
          .write(0, std::as_bytes(std::span(metadata_)));
    }
    return files;
  }

  /// After a failed write in the background, where the communicator cannot be used, this tells rank 0 not to wait.
  void signal_failure() const noexcept {
    // On a full disk, this makes space for the new file.
    for (std::size_t field = 0; field < writer_->fields(); ++field)
      while_tearing_down([&] { remove_file(get_file_path(field, rank_, kPartialSuffix)); });
    while_tearing_down([&] { create_file(get_file_path(0, rank_, kFailedSuffix)); });
  }

  /// Waits for every rank's files to appear, and writes the manifest.
  void publish() {
    if (!is_publisher_) return;
    const Clock::time_point deadline = Clock::now() + timeout_;
    for (std::size_t index = 0; index < manifest_.ranks * (1 + manifest_.moments); ++index) {
      const std::size_t field = index / manifest_.ranks, rank = index % manifest_.ranks;
      wait_for_file(get_file_path(field, rank), rank, deadline);
      manifest_.files[Manifest::file_name(field, rank)] = RawSafetensorsFile(get_file_path(field, rank)).record;
    }
    for (std::size_t rank = 0; rank < manifest_.metadata.size(); ++rank) {
      const std::string name = Manifest::get_metadata_file_name(rank);
      if (manifest_.files.contains(name)) wait_for_file(absolute_folder_ / name, rank, deadline);
    }
    publish_checkpoint(absolute_folder_, manifest_);
    decisions_.record_saved_step(manifest_.ledger.steps);
    if (retention_) prune_checkpoints(absolute_folder_.parent_path(), *retention_);
  }

  void stop_waiting() { is_cancelled_ = true; }

  /// From now on, `publish` waits only for ranks whose files keep changing, so a crashing job can still finish its
  /// save.
  void notify_communicator_failure() { has_communicator_failed_ = true; }

  void clean_up() const noexcept {
    if (is_publisher_) remove_if_incomplete(absolute_folder_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool has_metadata_file() const { return metadata_.size() > kMaxInlineMetadataBytes; }

  void record_metadata(const std::vector<std::size_t>& sizes, const std::vector<std::string>& summaries) {
    std::vector<Json> values(sizes.size());
    for (std::size_t rank = 0; rank < sizes.size(); ++rank) {
      if (sizes[rank] > kMaxInlineMetadataBytes) {
        manifest_.files[Manifest::get_metadata_file_name(rank)] = {sizes[rank], summaries[rank]};
      } else {
        values[rank] = Json::parse(summaries[rank]);
      }
    }
    manifest_.metadata = RankMetadata(std::move(values));
  }

  [[nodiscard]] Path get_file_path(std::size_t field, std::size_t rank, const char* suffix = "") const {
    return absolute_folder_ / (Manifest::file_name(field, rank) + suffix);
  }

  // A value that changes with each write to one of the rank's unfinished files.
  [[nodiscard]] std::uint64_t read_write_progress(std::size_t rank) const {
    std::uint64_t progress = 0;
    for (std::size_t field = 0; field < writer_->fields(); ++field) {
      try {
        progress += InputFile(get_file_path(field, rank, kPartialSuffix)).identity;
      } catch (const IoError&) {  // not yet created, or renamed already
      }
    }
    return progress;
  }

  void wait_for_file(const Path& path, std::size_t rank, Clock::time_point deadline) const {
    constexpr std::chrono::seconds kStallTimeout{5};
    std::uint64_t progress = 0;
    Clock::time_point progress_time = Clock::now();
    const auto should_stop = [&](std::chrono::nanoseconds /*elapsed*/) {
      const std::uint64_t previous = std::exchange(progress, has_communicator_failed_ ? read_write_progress(rank) : 0);
      if (!has_communicator_failed_ || progress != previous) progress_time = Clock::now();
      if (Clock::now() - progress_time > kStallTimeout || is_present(get_file_path(0, rank, kFailedSuffix)))
        throw CheckpointError({"rank ", rank, " failed to write ", path.string()});
      return is_cancelled_ || Clock::now() > deadline;
    };
    if (!wait_until_present(path, should_stop)) throw_not_visible(path);
  }

  Verdict& decisions_;
  std::size_t rank_;  // counted over the replicas too
  bool is_writer_, is_publisher_;
  std::chrono::milliseconds timeout_;
  std::optional<RetentionPolicy> retention_;
  std::string metadata_;
  Manifest manifest_;
  std::optional<ShardWriter> writer_;
  std::optional<WriterLock> writer_lock_;
  Path folder_, absolute_folder_;  // the process may change its directory while a save is pending
  std::atomic<bool> is_cancelled_ = false, has_communicator_failed_ = false;
};

}  // namespace detail
}  // namespace shardopt
