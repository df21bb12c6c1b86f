// Each of these must fail to compile, with a message that test_consumers.py looks for.
#include <shardopt/shardopt.hpp>

using namespace shardopt;

void refused(const Model& model, ThreadCommunicator<>& comm, int not_a_communicator) {
  const PartitionedOptimizer<Stage::Two, Bf16> with_int(model, not_a_communicator);
  const PartitionedOptimizer<Stage::Two, Bf16, int> bad_offload(model, comm);
  const PartitionedOptimizer<Stage::Two, Precision<BFloat16, BFloat16, BFloat16>> narrow_masters(model, comm);
  PartitionedOptimizer<Stage::Three, Bf16> optimizer(model, comm);
  static_cast<void>(optimizer.weights(0)["dangling"]);
}

template class shardopt::PartitionedOptimizer<Stage::Two, float>;
