#include "cuda_rig.hpp"

#include <shardopt/conformance.hpp>

#include "support/checks.hpp"
#include "support/run_on_threads.hpp"
#include "support/scenario.hpp"

namespace testing {

void run_on_device(const Setup& setup, const std::function<void(Rank&)>& body) {
  run_on_threads<CudaDevice>(
      setup, [](CudaDevice*) { return CudaOptions{}; }, body);
}

void run_on_nccl(const Topology<NcclCommunicator>& topology, int rank, const std::function<void(Rank&)>& body) {
  run_as_rank(topology, rank, body);
}

void check_nccl(NcclCommunicator& comm) {
  const bool is_ordered = comm.reduction() == Reduction::Ordered;
  CHECK(check_transfers(comm) == (is_ordered ? 21 : 27));
  run_on_nccl(Topology(comm), comm.rank(), [&](Rank& rank) {
    for (std::uint64_t seed = 0; const Stage stage : kStages) {
      const Scenario scenario(++seed);
      const Setup setup{.stage = stage, .format = kFormats[seed % 3], .ranks = comm.size()};
      const Trajectory found = play(scenario, rank, stage, setup.format);
      check_against_reference(scenario, setup, found);
      if (is_ordered) CHECK(found.is_identical_to(play(scenario, setup)));
    }
  });
}

}  // namespace testing
