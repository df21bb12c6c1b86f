#pragma once

#include <shardopt/comm/communicator.hpp>

namespace shardopt {

/// The communicators of a job in which not all ranks share one sharded model. It borrows them, and they must be on
/// one device. A plain communicator stands for a topology of shards alone.
template <class Comm>
class Topology {
 public:
  /// The ranks that the state is split over.
  explicit Topology(Comm& shards) : shards_(&shards) {}

  /// The ranks that hold the same shard as this one, such as one on each machine.
  [[nodiscard]] Topology with_replicas(Comm& replicas) const {
    Topology result = *this;
    result.replicas_ = &replicas;
    return result;
  }

  /// Ranks that hold other parts of the model, and share its norm, its overflows and its loss scale. It may be the
  /// whole job, or just one rank of each part.
  [[nodiscard]] Topology with_verdict(Comm& verdict) const {
    Topology result = *this;
    result.verdict_ = &verdict;
    return result;
  }

  [[nodiscard]] Comm& shards() const { return *shards_; }
  [[nodiscard]] Comm* replicas() const { return replicas_; }
  [[nodiscard]] Comm* verdict() const { return verdict_; }

 private:
  Comm* shards_;
  Comm* replicas_ = nullptr;
  Comm* verdict_ = nullptr;
};

}  // namespace shardopt
