#pragma once

// Everything that needs only the standard library. MPI is in <shardopt/comm/mpi.hpp>.

#include <shardopt/adapters/any_optimizer.hpp>
#include <shardopt/comm/threads.hpp>
#include <shardopt/distribution.hpp>
#include <shardopt/partitioned_optimizer.hpp>
