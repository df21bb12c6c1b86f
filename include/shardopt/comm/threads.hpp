#pragma once

#include <chrono>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include <shardopt/comm/copying_communicator.hpp>
#include <shardopt/comm/queued_communicator.hpp>
#include <shardopt/comm/thread_transport.hpp>

namespace shardopt {

/// A communicator between the threads of one process.
template <Device D = HostDevice>
class ThreadCommunicator : public QueuedCommunicator<ThreadTransport, D> {
 public:
  ThreadCommunicator(ThreadGroup& group, int rank, const typename D::Options& options = {}, bool overlap = true)
      : QueuedCommunicator<ThreadTransport, D>(ThreadTransport(group, rank), options, overlap, group.size()) {}
};

template <Device D>
requires(!RunsHostTasks<D>) class ThreadCommunicator<D> : public CopyingCommunicator<ThreadTransport, D> {
 public:
  /// A GPU's ranks always overlap: they could not share its default stream.
  ThreadCommunicator(ThreadGroup& group, int rank, const typename D::Options& options = {}, bool /*overlap*/ = true)
      : CopyingCommunicator<ThreadTransport, D>(ThreadTransport(group, rank), options) {}
};

template <Device D = HostDevice>
struct RunOptions {
  std::chrono::milliseconds deadline = kDefaultDeadline;
  bool overlap = true;  ///< on the CPU, false communicates on the rank's own thread
  typename D::Options device{};
};

/// Calls `body(communicator)` on one thread per rank. If a rank throws, the others' collectives throw too, and the
/// first exception is rethrown here once all ranks have ended.
template <Device D = HostDevice, class Body>
void run_ranks(int ranks, const Body& body, const RunOptions<D>& options = {}) {
  ThreadGroup group(ranks, options.deadline);
  std::once_flag first;
  std::exception_ptr failure;
  const auto report_failure = [&](int rank) {
    std::call_once(first, [&] { failure = std::current_exception(); });
    group.abort(rank, detail::describe_current_exception());
  };
  const auto run_rank = [&](int rank) {
    // Outlives the handler, so that the other ranks learn why this one left.
    std::optional<ThreadCommunicator<D>> comm;
    try {
      body(comm.emplace(group, rank, options.device, options.overlap));
    } catch (...) {
      report_failure(rank);
    }
  };

  std::vector<std::thread> threads;
  try {
    for (int rank = 1; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
    run_rank(0);
  } catch (...) {
    report_failure(0);
  }
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardopt
