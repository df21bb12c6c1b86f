#pragma once

#include <cstddef>
#include <future>
#include <memory>
#include <optional>
#include <utility>

#include <shardopt/basic_optimizer.hpp>
#include <shardopt/checkpoint/save_job.hpp>

namespace shardopt {
namespace detail {

inline Path save(Parts& parts, const Path& run, const SaveOptions& options) {
  const auto lock = parts.lock_intact();
  SaveJob job(parts, run, options);
  // The write uses the device, so it stays on this thread. No rank waits for another before it syncs.
  std::packaged_task write([&] {
    return job.write([&](std::size_t field, const ByteSink& sink) { parts.access.export_field(field, sink); });
  });
  write();
  try {
    job.wait_for(parts.consensus,
                 std::async(std::launch::async, [&] { ShardWriter::commit_files(write.get_future().get()); }));
    parts.check_swap_files();
    job.wait_for(parts.consensus, std::async(std::launch::async, [&] { job.publish(); }));
  } catch (...) {
    job.clean_up();
    throw;
  }
  return job.folder();
}

}  // namespace detail

/// Collective. Creates the directory `run`, locks it against other jobs, and checks that the ranks can save to it.
/// A save does the same, so this only moves those errors to the start of the job.
template <class Weight, class Gradient>
void prepare_saving(BasicOptimizer<Weight, Gradient>& optimizer, const Path& run) {
  detail::Parts& parts = detail::EngineAccess::of(optimizer)->parts();
  const auto lock = parts.lock_intact();
  parts.consensus.together<CheckpointError>([&] {
    if (parts.consensus.rank() == 0) detail::lock_run_directory(parts, run);
  });
  detail::wait_until_visible(parts, std::filesystem::absolute(run) / detail::kRunLockName, kDefaultDeadline,
                             detail::is_checkpoint_writer(parts));
}

/// Collective, between steps. Saves all state as the next checkpoint in the folder `run`, and returns its path once it
/// is durable. If it throws, on every rank, the earlier checkpoints are as they were.
template <class Weight, class Gradient>
Path save_checkpoint(BasicOptimizer<Weight, Gradient>& optimizer, const Path& run, const SaveOptions& options = {}) {
  return detail::save(detail::EngineAccess::of(optimizer)->parts(), run, options);
}

/// A save that runs in the background, and is published as soon as all ranks have written. Its destructor waits for
/// this rank's share of that, and prints a failure to stderr unless `wait` has been called.
class [[nodiscard]] PendingSave {
 public:
  PendingSave(const std::shared_ptr<detail::Engine>& engine, const Path& run, const SaveOptions& options)
      : work_(std::make_unique<Work>()) {
    work_->engine = engine;
    detail::Parts& parts = engine->parts();
    const auto lock = parts.lock_intact();
    if (!parts.plan.sharding.snapshot) throw UsageError({"saving in the background needs the option `snapshot`"});
    work_->job.emplace(parts, run, options);
    work_->snapshot = parts.snapshot;
    std::byte* end = parts.snapshot->at();
    for (std::size_t field = 0; field < work_->job->writer().fields(); ++field) {
      parts.access.export_field(field, [&](std::span<const std::byte> bytes) {
        kernels::streaming_copy(std::exchange(end, end + bytes.size()), bytes.data(), bytes.size());
      });
    }
    parts.check_swap_files();
    work_->start();
  }

  /// Collective. Returns the checkpoint's path once it is durable, or throws on every rank.
  Path wait() {
    if (work_ == nullptr) throw UsageError({"this save has been waited for"});
    const std::unique_ptr<Work> work = std::move(work_);
    work->is_awaited = true;
    try {
      detail::Parts& parts = work->engine->parts();
      const auto lock = parts.lock();  // the save has its copy, even if the state has been lost since
      work->job->wait_for(parts.consensus, work->writing);
      work->job->wait_for(parts.consensus, work->publishing);
    } catch (...) {
      work->job->stop_waiting();
      work->publishing.wait();
      work->job->clean_up();
      throw;
    }
    return work->job->folder();
  }

 private:
  struct Work {
    std::shared_ptr<detail::Engine> engine;
    std::shared_ptr<const detail::Buffer> snapshot;
    std::optional<detail::SaveJob> job;
    std::shared_future<void> writing, publishing;
    bool is_awaited = false;

    ~Work() {
      if (is_awaited || !publishing.valid()) return;
      if (!detail::run_and_log_failure({"the background save of ", job->folder().native(), " failed"},
                                       [&] { wait_for_this_rank(); }))
        job->clean_up();
    }

    void wait_for_this_rank() {
      while (publishing.wait_for(detail::kHeartbeatInterval) != std::future_status::ready) {
        try {
          const auto lock = engine->parts().lock();
          engine->parts().backend->poll();
        } catch (const std::exception&) {
          job->notify_communicator_failure();
          break;
        }
      }
      publishing.get();
    }

    void write_snapshot() {
      const std::byte* next = snapshot->at();
      try {
        detail::ShardWriter::commit_files(job->write([&](std::size_t field, const detail::ByteSink& sink) {
          sink({std::exchange(next, next + job->writer().data_bytes(field)), job->writer().data_bytes(field)});
        }));
      } catch (...) {
        job->signal_failure();
        throw;
      }
    }

    void start() {
      writing = std::async(std::launch::async, [this] { write_snapshot(); });
      publishing = std::async(std::launch::async, [this, written = writing] {
        written.get();
        job->publish();
      });
    }
  };

  std::unique_ptr<Work> work_;
};

/// Collective, between steps. Like `save_checkpoint`, but returns once the state is copied into the snapshot.
template <class Weight, class Gradient>
PendingSave start_saving(BasicOptimizer<Weight, Gradient>& optimizer, const Path& run,
                         const SaveOptions& options = {}) {
  return {detail::EngineAccess::of(optimizer), run, options};
}

}  // namespace shardopt
