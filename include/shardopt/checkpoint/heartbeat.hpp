#pragma once

// A rank may take longer to sync its files than the communicator's timeout. So such work runs on another thread, and
// the ranks exchange their status meanwhile.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <future>
#include <optional>
#include <vector>

#include <shardopt/engine/consensus.hpp>

namespace shardopt::detail {

inline constexpr std::chrono::milliseconds kHeartbeatInterval{50};

/// Collective. Returns once `work` has finished on every rank. All ranks throw a CheckpointError if it has thrown on
/// one, or if it is still running on one `timeout` after it has finished on another.
inline void wait_for_all_ranks(Consensus& consensus, const std::shared_future<void>& work,
                               std::chrono::milliseconds timeout) {
  using Clock = std::chrono::steady_clock;
  enum class Status : std::uint8_t { Running, Finished, TimedOut };
  std::optional<Clock::time_point> finish_time;
  while (true) {
    if (!finish_time && work.wait_for(kHeartbeatInterval) == std::future_status::ready) finish_time = Clock::now();
    Status status = Status::Running;
    if (finish_time) status = Clock::now() - *finish_time > timeout ? Status::TimedOut : Status::Finished;
    const std::vector<Status> statuses = consensus.gather(status);
    const auto running = std::find(statuses.begin(), statuses.end(), Status::Running);
    if (running == statuses.end()) break;
    if (std::find(statuses.begin(), statuses.end(), Status::TimedOut) == statuses.end()) continue;
    throw CheckpointError({"rank ", running - statuses.begin(), " did not finish its file operations within ",
                           timeout.count(), " ms; raise SaveOptions::deadline"});
  }
  consensus.together<CheckpointError>([&] { work.get(); });
}

}  // namespace shardopt::detail
