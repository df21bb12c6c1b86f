#pragma once

#include <cstdio>
#include <exception>
#include <functional>
#include <stdexcept>
#include <vector>

#include <shardopt/shardopt.hpp>

#include "flags.hpp"
#ifdef LAUNCHER_HAS_MPI
#include "mpi_job.hpp"
#endif

namespace launcher {

/// What a program needs of its communicator, whichever that is.
struct Ranks {
  int rank;
  int size;
  std::function<std::vector<double>(double)> gather;

  /// Collective, so it is a barrier too.
  [[nodiscard]] double mean(double mine) const {
    double sum = 0;
    for (const double value : gather(mine)) sum += value;
    return sum / size;
  }

  void barrier() const { static_cast<void>(mean(0)); }
};

template <class Comm>
Ranks ranks_of(Comm& comm) {
  return {comm.rank(), comm.size(), [&](double mine) { return shardopt::detail::gather_from_all(comm, mine); }};
}

/// Starts the ranks that the flags ask for, and calls `body(communicator)` on each.
template <class Body>
void start_ranks(const JobFlags& flags, const Body& body) {
  if (flags.transport == "threads") return shardopt::run_ranks(flags.ranks, body);
#ifdef LAUNCHER_HAS_MPI
  run_mpi_ranks(flags.ranks, flags.arguments, body);
#else
  throw std::runtime_error("this program was built without MPI; install it and configure again");
#endif
}

/// The same, but calls `body(optimizer, ranks)` with the optimizer that the flags ask for.
template <class Body>
void launch(const JobFlags& flags, const shardopt::Model& model, shardopt::AnyOptions options, const Body& body) {
  options.offload.directory = flags.offload_directory;
  start_ranks(flags, [&](auto& comm) {
    shardopt::AnyOptimizer optimizer(flags.strategy(), model, comm, options);
    body(optimizer, ranks_of(comm));
  });
}

/// Runs a program's body, and turns an exception into a message and an exit status.
template <class Body>
int report_errors(const Body& body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

inline double mebibytes(std::size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

}  // namespace launcher
