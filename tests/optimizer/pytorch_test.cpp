#include <fstream>

#include <nlohmann/json.hpp>

#include "support/checks.hpp"
#include "support/reference.hpp"

using namespace testing;

namespace {

constexpr double kTolerance = 2e-6;

AdamOptions options_of(const nlohmann::json& record) {
  AdamOptions options{.groups = {}, .max_gradient_norm = record["max_norm"].get<double>(), .bucket_elements = 256};
  for (const nlohmann::json& group : record["groups"]) {
    options.groups.push_back({.lr = group["lr"],
                              .beta1 = group["betas"][0],
                              .beta2 = group["betas"][1],
                              .eps = group["eps"],
                              .weight_decay = group["weight_decay"],
                              .decay = group["decoupled"] ? Decay::Decoupled : Decay::L2});
  }
  return options;
}

// Each rank's gradient is the recorded one plus an offset, and the offsets add up to zero.
void replay_step(Optimizer& optimizer, const nlohmann::json& step, float offset) {
  for (GroupId id = 0; id < step["lr"].size(); ++id) {
    Adam::Group group = optimizer.group(id);
    group.lr = step["lr"][id];
    optimizer.set_group(id, group);
  }
  const auto pass = optimizer.begin_backward();
  for (std::size_t tensor = 0; tensor < step["gradients"].size(); ++tensor) {
    if (step["gradients"][tensor].is_null()) continue;
    auto gradient = step["gradients"][tensor].get<Values>();
    for (float& value : gradient) value += offset;
    pass->push({tensor}, gradient);
  }
  pass->finish();
  CHECK(optimizer.step().norm == doctest::Approx(step["norm"].get<double>()).epsilon(kTolerance));
  for (std::size_t tensor = 0; tensor < step["weights"].size(); ++tensor) {
    CHECK(relative_error(optimizer.read(TensorId{tensor}, Field::Master), step["weights"][tensor]) < kTolerance);
  }
}

}  // namespace

TEST_CASE("norms, weights and moments follow a trajectory recorded from PyTorch") {
  const nlohmann::json record =
      nlohmann::json::parse(std::ifstream("tests/fixtures/pytorch.json"));  // run from the checkout
  const nlohmann::json& tensors = record["tensors"];
  REQUIRE(record["steps"].size() == 6);
  Model model;
  for (const nlohmann::json& tensor : tensors) {
    model.add({.name = tensor["name"], .shape = tensor["shape"], .unit = model.unit_count(), .group = tensor["group"]});
  }

  for (const int ranks : kWorldSizes) {
    run_everywhere(ranks, model, options_of(record), [&](Optimizer& optimizer, int rank) {
      optimizer.initialize(
          [&](TensorId id, std::size_t index) { return tensors[id.index]["initial"][index].get<float>(); });
      for (const nlohmann::json& step : record["steps"])
        replay_step(optimizer, step, static_cast<float>(2 * rank + 1 - ranks) / 32);
      for (const nlohmann::json& tensor : tensors) {
        const auto name = tensor["name"].get<std::string>();
        CHECK(optimizer.steps(name) == tensor["steps"].get<std::uint64_t>());
        CHECK(relative_error(optimizer.read(name, Field::FirstMoment), tensor["exp_avg"]) < kTolerance);
        CHECK(relative_error(optimizer.read(name, Field::SecondMoment), tensor["exp_avg_sq"]) < kTolerance);
      }
    });
  }
}
