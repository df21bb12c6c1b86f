#include <atomic>

#include "support/checks.hpp"
#include "support/scenario.hpp"

using namespace testing;

namespace {

void check_everywhere(const Model& model, int ranks, std::size_t bucket_elements) {
  Scenario scenario(1, model);  // seed 1 clips
  scenario.options.bucket_elements = bucket_elements;
  for_each_setup({.ranks = ranks},
                 [&](const Setup& setup) { check_against_reference(scenario, setup, play(scenario, setup)); });
}

bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 64 == 0; }

}  // namespace

TEST_CASE("ranks that hold only padding join every collective") { check_everywhere(model_of({5}), 8, 64); }

TEST_CASE("every element and its moments come back under the right name and index") {
  for (const std::size_t multiple : kMultiples) {
    const Model model = model_of({7, 1, 15, 11}, multiple);
    const auto distinct = [](TensorId tensor, std::size_t index) {
      return static_cast<float>(2000 * tensor.index + index);
    };
    for (const int ranks : {3, 5}) {
      const auto body = [&](Optimizer& optimizer, int /*rank*/) {
        optimizer.initialize(distinct);
        const auto pass = optimizer.begin_backward();
        for (std::size_t index = 0; index < 4; ++index) {
          const Values values = counting(model.elements({index}), distinct({index}, 0));
          CHECK(optimizer.working_weights({index}) == values);
          pass->write({index}, values);
        }
        pass->finish();
        optimizer.step();
        for (std::size_t index = 0; index < 4; ++index) {
          Values values = counting(model.elements({index}), distinct({index}, 0));
          CHECK(optimizer.read(TensorId{index}, Field::Master) == values);
          CHECK(optimizer.read(TensorId{index}, Field::FirstMoment) == values);
          for (float& value : values) value *= value;
          CHECK(optimizer.read(TensorId{index}, Field::SecondMoment) == values);
        }
      };
      run_everywhere(ranks, model, {.groups = {{.lr = 0, .beta1 = 0, .beta2 = 0}}, .bucket_elements = 32}, body,
                     {Format::Fp32});
    }
  }
}

TEST_CASE("leftover bytes in padding and reused buffers never enter the gradient") {
  for (const std::size_t multiple : kMultiples) {
    const Model model = model_of({10, 9, 10, 7, 10, 8}, multiple);
    run_everywhere(4, model, {.max_gradient_norm = 1, .bucket_elements = 32}, [&](Optimizer& optimizer, int /*rank*/) {
      for (std::size_t step = 0; step < 3; ++step) {
        const auto pass = optimizer.begin_backward();
        pass->write({step + 3}, Values(model.elements({step + 3}), 2), Contents::Unspecified);
        pass->finish();
        const StepResult result = optimizer.step();
        CHECK(result.outcome == Outcome::Applied);
        CHECK(result.norm == 2 * std::sqrt(static_cast<double>(model.elements({step + 3}))));
      }
    });
  }
}

TEST_CASE("every view and every piece of a collective is aligned to 64 bytes") {
  Model model;
  for (const std::size_t size : {3U, 5U, 1001U}) model.add({.name = std::to_string(size), .shape = {size}});
  std::atomic<int> collectives = 0;
  const auto spy = [&](int /*rank*/, const Transfer& transfer) {
    if (transfer.label.purpose == Purpose::Setup) return;  // on host memory
    ++collectives;
    CHECK((is_aligned(transfer.send) && is_aligned(transfer.receive) && transfer.bytes % 64 == 0));
  };
  for_each_setup({.ranks = 3, .spy = spy}, [&](const Setup& setup) {
    collectives = 0;
    run(setup, model, {.bucket_elements = 333}, [&](Optimizer& optimizer, int /*rank*/) {
      const auto pass = optimizer.begin_backward();
      for (const TensorId tensor : {kA, kB, kC}) {
        CHECK(is_aligned(optimizer.weights(0)->address(tensor)));
        CHECK(is_aligned(pass->claim(tensor)));
      }
      pass->finish();
      optimizer.step();
    });
    CHECK(collectives >= 3 * 9);
  });
}

TEST_CASE("empty and one-element tensors keep their names and shapes") {
  Model model;
  for (const Shape& shape : {Shape{0}, Shape{}, Shape{1}, Shape{6}, Shape{400}, Shape{4, 0}}) {
    model.add({.name = to_string(shape), .shape = shape, .unit = model.unit_count()});
  }
  CHECK(model.elements(model.find("[]")) == 1);
  check_everywhere(model, 4, 128);
}

TEST_CASE("a model with no elements at all, or no tensors, still steps") {
  for (const Model& model : {Model(), model_of({0, 0})}) {
    run_everywhere(2, model, {}, [](Optimizer& optimizer, int /*rank*/) {
      optimizer.backward({});
      CHECK(optimizer.step() == StepResult{Outcome::Applied, 0, optimizer.loss_scale(), 1});
    });
  }
}

TEST_CASE("a tensor may be larger than a bucket") {
  Scenario scenario(1, model_of({10, 1000, 10}));
  scenario.options.buffers = {.open_units = 1, .leased_units = 1, .prefetch_units = 0, .max_extra_bytes = 0};
  for_each_setup({}, [&](const Setup& setup) {
    scenario.options.bucket_elements = 1 << 20;
    const Trajectory whole = play(scenario, setup);
    scenario.options.bucket_elements = 64;
    CHECK(play(scenario, setup).is_identical_to(whole));
  });
}

TEST_CASE("frozen tensors keep their bits, beside trainable ones and in a group of their own") {
  for (const std::size_t multiple : kMultiples) {
    Model model;
    model.add({.name = "before", .shape = {7 * multiple}});
    model.add({.name = "frozen", .shape = {1000}, .frozen = true});
    model.add({.name = "after", .shape = {9 * multiple}});
    model.add({.name = "alone", .shape = {5 * multiple}, .unit = 1, .group = 1, .frozen = true});
    check_everywhere(model, 3, 256);
  }
}

TEST_CASE("an fp32 tensor lies beside 16-bit ones") {
  for (const std::size_t multiple : kMultiples) {
    Model model;
    model.add({.name = "weight", .shape = {9 * multiple}});
    model.add({.name = "norm", .shape = {3 * multiple}, .keep_fp32 = true});
    check_everywhere(model, 2, 256);
  }
}

TEST_CASE("weights and gradients have stable addresses at stage 1, and weights at stage 2") {
  for (const Stage stage : {Stage::One, Stage::Two}) {
    run({.stage = stage}, model_of({100, 100, 100, 100, 100}), {.bucket_elements = 64}, [&](Optimizer& optimizer, int) {
      std::vector<std::pair<const void*, const void*>> seen;
      for (int step = 0; step < 3; ++step) {
        const auto pass = optimizer.begin_backward();
        seen.emplace_back(optimizer.weights(1)->address(kB), stage == Stage::One ? pass->claim(kB) : nullptr);
        pass->finish();
        optimizer.step();
      }
      CHECK(std::count(seen.begin(), seen.end(), seen[0]) == 3);
    });
  }
}
