// Fits y = w . x on two ranks. Each rank sees its own samples and holds half of the optimizer's state.
#include <cstdio>
#include <random>

#include <shardopt/shardopt.hpp>

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace shardopt;
  constexpr std::size_t kFeatures = 64;

  Model model;  // names and shapes only; a unit is what is gathered and reduced together, usually a layer
  const TensorId w = model.add({.name = "linear.weight", .shape = {kFeatures}, .unit = 0});

  run_ranks(2, [&](auto& comm) {  // threads here; or an MpiCommunicator, or your own
    PartitionedOptimizer<Stage::Two, Bf16, NoOffload> optimizer(model, comm,
                                                                {.groups = {{.lr = 0.01}}, .max_gradient_norm = 1.0});
    optimizer.initialize([](TensorId, std::size_t /*first*/, std::span<float> values) {
      for (float& value : values) value = 0;  // asked only for the ranges that this rank owns
    });

    std::mt19937 random(static_cast<unsigned>(comm.rank()));
    std::normal_distribution<float> normal;
    for (int step = 1; step <= 500; ++step) {
      float loss = 0;
      for (int micro = 0; micro < 8; ++micro) {     // any number of passes add up, in fp32
        const auto weights = optimizer.weights(0);  // a lease; at stage 3 this gathers the unit
        float x[kFeatures];
        float error = 0;
        for (std::size_t i = 0; i < kFeatures; ++i) {
          x[i] = normal(random);
          error += (weights[w][i] - 0.5F) * x[i];  // the true weights are all 0.5
        }
        loss += error * error / 8;

        auto pass = optimizer.begin_backward();
        const std::span<BFloat16> gradient = pass.gradients(0)[w];
        for (std::size_t i = 0; i < kFeatures; ++i) gradient[i] = BFloat16(pass.loss_scale() * 2 * error * x[i]);
        pass.done(0);  // the reduction starts here, and overlaps the next unit's backward
        pass.finish();
      }
      const StepReport report = optimizer.step();
      if (comm.rank() == 0 && step % 100 == 0) {
        std::printf("step %d  loss %.5f  gradient norm %.4f\n", step, loss, report.gradient_norm());
      }
    }
  });
}
