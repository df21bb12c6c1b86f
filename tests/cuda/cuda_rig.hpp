#pragma once

#include <shardopt/comm/nccl.hpp>
#include <shardopt/cuda.hpp>

#include "support/rig.hpp"

namespace testing {

void run_on_nccl(const Topology<NcclCommunicator>& topology, int rank, const std::function<void(Rank&)>& body);

/// Checks the transfers, then that a random model gets the bits that it gets on the CPU. Under a native reduction it
/// must match the reference instead.
void check_nccl(NcclCommunicator& comm);

}  // namespace testing
