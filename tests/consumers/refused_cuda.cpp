// Must fail to compile, as it is not given to nvcc.
#include <shardopt/cuda.hpp>

using namespace shardopt;

void refused(const Model& model, ThreadCommunicator<CudaDevice>& comm) {
  PartitionedOptimizer<Stage::Two, Bf16>(model, comm).step();
}
