#pragma once

#include <functional>
#include <string>
#include <vector>

#include <shardopt/comm/mpi.hpp>

namespace launcher {

/// Calls `body` in each process of an MPI job. Outside one, it first replaces this process with mpirun, which
/// starts `ranks` copies of the program on this machine.
void run_mpi_ranks(int ranks, const std::vector<std::string>& arguments,
                   const std::function<void(shardopt::MpiCommunicator&)>& body);

}  // namespace launcher
