// Compiled once for each set of compiler flags, with ENTRY as the function's name.
#include "small_run.hpp"

#include <shardopt/shardopt.hpp>

SmallRun ENTRY(std::optional<shardopt::Isa> isa) {
  using namespace shardopt;
  Model model;
  model.add({.name = "w", .shape = {1001}});
  SmallRun result;
  const auto body = [&](auto& comm) {
    PartitionedOptimizer<Stage::Two, Bf16> optimizer(model, comm,
                                                     {.groups = {{.weight_decay = 0.1}}, .max_gradient_norm = 1});
    optimizer.initialize([](TensorId, std::size_t first, std::span<float> values) {
      for (float& value : values) value = static_cast<float>(first++) / 1024;
    });
    for (int step = 0; step < 4; ++step) {
      auto pass = optimizer.begin_backward();
      const std::span<BFloat16> gradient = pass.gradients(0)["w"];
      for (int index = 0; BFloat16 & value : gradient)
        value = BFloat16(static_cast<float>(++index * (step + 3) % 97 + comm.rank()));
      if (step == 2) gradient[500].bits = 0x7FC0;
      pass.finish();
      const Outcome outcome = optimizer.step().outcome();
      if (comm.rank() == 0) result.outcomes.push_back(outcome);
    }
    std::vector<float> masters = optimizer.read("w", Field::Master);
    if (comm.rank() == 0) result.masters = std::move(masters);
  };
  run_ranks(2, body, {.device = {.isa = isa}});
  return result;
}
