#pragma once

#include <cstddef>

namespace shardopt {

/// The sizes of a Topology's communicators. A plain number is that of the shards.
struct RankCounts {
  int shards, replicas, verdict;

  RankCounts(int shard_ranks, int replica_ranks = 1, int verdict_ranks = 1)
      : shards(shard_ranks), replicas(replica_ranks), verdict(verdict_ranks) {}
};

/// The bytes that one rank moves in a step of one micro-batch, under the ordered reduction.
struct Traffic {
  std::size_t to_ranks = 0;        ///< at most, if a step leases each unit twice; as many are received
  std::size_t over_host_link = 0;  ///< both ways together
  std::size_t disk = 0;            ///< read and written together
};

/// The bytes that one rank allocates, which are the same on every rank. The first group is on the device.
struct MemoryPlan {
  std::size_t weights = 0;  ///< whole, or this rank's shards at stage 3
  std::size_t masters = 0;  ///< none for fp32 or frozen tensors, and half for split ones
  std::size_t moments = 0;
  std::size_t gradient_shard = 0;    ///< the fp32 sum over ranks and passes
  std::size_t gradient_buffers = 0;  ///< what backward writes into: the whole model at stage 1, else a few units
  std::size_t accumulator = 0;       ///< only under Schedule::OncePerStep
  std::size_t lease_buffers = 0;     ///< gathered units at stage 3
  std::size_t receive_buffer = 0;    ///< one bucket
  std::size_t offload_buffers = 0;   ///< through which state on the host passes
  std::size_t bookkeeping = 0;       ///< step counts, coefficients and the like

  std::size_t pinned = 0;  ///< host memory that the device copies to and from
  std::size_t host = 0;    ///< pageable host memory
  std::size_t disk = 0;    ///< state in files

  Traffic traffic{};

  [[nodiscard]] std::size_t device() const {
    return weights + masters + moments + gradient_shard + gradient_buffers + accumulator + lease_buffers +
           receive_buffer + offload_buffers + bookkeeping;
  }
  /// All memory, wherever it is.
  [[nodiscard]] std::size_t total() const { return device() + pinned + host; }
};

}  // namespace shardopt
