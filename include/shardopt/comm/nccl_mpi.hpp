#pragma once

#include <chrono>

#include <shardopt/comm/mpi.hpp>
#include <shardopt/comm/nccl.hpp>

namespace shardopt {

/// Collective. Gives a seat to each rank of an MPI communicator.
inline NcclSeat nccl_seat(MPI_Comm comm, std::chrono::milliseconds deadline = kDefaultDeadline) {
  MpiCommunicator bootstrap(comm, {.deadline = deadline, .overlap = false, .device = {.threads = 1}});
  return nccl_seat(bootstrap);
}

}  // namespace shardopt
