#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <utility>

#include <shardopt/comm/mpi_transport.hpp>
#include <shardopt/comm/queued_communicator.hpp>

namespace shardopt {

struct MpiOptions {
  std::chrono::milliseconds deadline = kDefaultDeadline;
  bool overlap = true;        ///< communicates on a background thread, if MPI runs with MPI_THREAD_MULTIPLE
  bool shared_memory = true;  ///< ranks of one machine read each other's buffers, unless `device` has an allocator
  std::size_t max_message_bytes = std::size_t{1} << 22;  ///< the same on every rank
  HostOptions device{};
};

/// A communicator between MPI processes, on host memory. Its constructor and destructor are collective.
/// It works on a duplicate of `comm`, so the user's own messages never mix with its own.
class MpiCommunicator : public QueuedCommunicator<detail::MpiTransport> {
 public:
  explicit MpiCommunicator(MPI_Comm comm, const MpiOptions& options = {})
      : MpiCommunicator(connect(comm, options), options) {}

  void* allocate(std::size_t bytes) {
    drain();
    poll();
    void* memory = nullptr;
    guarded({.purpose = Purpose::Setup}, [&] { memory = transport().share(bytes, shares_memory_); });
    poll();
    return memory != nullptr ? memory : device().allocate(bytes, Memory::Device);
  }

  void deallocate(void* memory, std::size_t bytes) {
    drain();
    if (!transport().unshare(memory)) device().deallocate(memory, bytes, Memory::Device);
  }

 private:
  struct Connection {
    detail::MpiTransport transport;
    int neighbours = transport.count_neighbours();
    bool can_overlap = transport.allows_background_thread();
  };

  static Connection connect(MPI_Comm comm, const MpiOptions& options) {
    return {detail::MpiTransport(std::make_unique<detail::MpiLink>(comm, options.deadline, options.max_message_bytes))};
  }

  MpiCommunicator(Connection connection, const MpiOptions& options)
      : QueuedCommunicator(std::move(connection.transport), options.device, options.overlap && connection.can_overlap,
                           connection.neighbours),
        shares_memory_(options.shared_memory && options.device.allocator == nullptr && size() > 1) {}

  bool shares_memory_;
};

}  // namespace shardopt
