#pragma once

#include <cstddef>
#include <cstdint>

namespace shardopt {

/// What one rank has done since its optimizer was built.
struct Statistics {
  std::uint64_t reductions = 0;   ///< buckets of gradients
  std::uint64_t gathers = 0;      ///< buckets of weights
  std::uint64_t bytes_sent = 0;   ///< by those two, to other ranks
  std::size_t extra_buffers = 0;  ///< allocated beyond the MemoryPlan, and kept for later steps
  std::size_t extra_bytes = 0;
  std::size_t gathered_bytes = 0;  ///< in lease buffers that hold weights right now
};

}  // namespace shardopt
