#pragma once

#include <fstream>

#include <nlohmann/json.hpp>

#include <shardopt/shardopt.hpp>

#include "../../examples/own_rule/rms_prop.hpp"
#include "checks.hpp"

namespace testing {

/// Replays the recorded steps of RMSProp, and returns the masters.
template <class D>
Values train_with_own_rule(const typename D::Options& device) {
  const auto record = nlohmann::json::parse(std::ifstream("tests/fixtures/rules.json"));
  const std::vector<Values> gradients = record["gradients"];
  const Values initial = record["initial"];
  Values masters;
  const auto body = [&](auto& comm) {
    PartitionedOptimizer<Stage::Two, Fp32, NoOffload, RmsProp> optimizer(model_of({101}), comm,
                                                                         {.groups = {{.lr = 0.01, .alpha = 0.9}}});
    optimizer.initialize([&](TensorId, std::size_t first, std::span<float> values) {
      std::copy_n(&initial[first], values.size(), values.begin());
    });
    for (const Values& gradient : gradients) {
      auto pass = optimizer.begin_backward();
      pass.push(kA, gradient);
      pass.finish();
      optimizer.step();
    }
    masters = optimizer.read(kA, Field::Master);
  };
  run_ranks<D>(1, body, {.device = device});
  return masters;
}

}  // namespace testing
