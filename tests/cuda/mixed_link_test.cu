// The linker keeps one copy of each inline function, and this file's come first. The CPU's bits must not change.
#include <cstdio>

#include <shardopt/comm/nccl.hpp>
#include <shardopt/cuda.hpp>

#define ENTRY run_under_nvcc
#include "../programs/small_run.cpp"

// Only linked.
void construct_on_gpu(shardopt::NcclCommunicator& comm) {
  shardopt::PartitionedOptimizer<shardopt::Stage::Three, shardopt::Bf16>(shardopt::Model(), comm).step();
}

int main() {
  const std::vector<float> expected = run_plain(shardopt::Isa::Scalar).masters;
  const bool agree = !expected.empty() && run_under_nvcc({}).masters == expected && run_plain({}).masters == expected &&
                     run_avx2({}).masters == expected;
  std::puts(agree ? "all three files give the same bits" : "the files give different bits");
  return agree ? 0 : 1;
}
