#include <limits>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "support/checks.hpp"

using namespace testing;

namespace {

std::vector<Values> state_of(Optimizer& optimizer) {
  return {optimizer.working_weights(kA),
          optimizer.read(kA, Field::Master),
          optimizer.read(kA, Field::FirstMoment),
          optimizer.read(kA, Field::SecondMoment),
          {static_cast<float>(optimizer.steps(kA))}};
}

/// A pass whose gradient is 1 but for its last element.
void backward_ending_in(Optimizer& optimizer, float last) {
  Values gradient(optimizer.model().elements(kA), 1);
  gradient.back() = last;
  const auto pass = optimizer.begin_backward();
  pass->write(kA, gradient);
  pass->finish();
}

}  // namespace

TEST_CASE("one infinity in mid-window, in an element that another rank owns, skips the step on all ranks") {
  const AdamOptions options{.loss_scaling = {.initial = 64, .hysteresis = 1}};
  const auto body = [](Optimizer& optimizer, int rank) {
    optimizer.backward({{kA, 1}});
    optimizer.step();
    const auto before = state_of(optimizer);
    for (int micro = 1; micro <= 4; ++micro) backward_ending_in(optimizer, rank == 0 && micro == 2 ? kInfinity : 1);
    CHECK(optimizer.step() == StepResult{Outcome::NonFinite, kInfinity, 64, 1});
    CHECK(state_of(optimizer) == before);

    optimizer.backward({{kA, 1}});
    CHECK(optimizer.step() == StepResult{Outcome::Applied, 17, 32, 2});
  };
  run_everywhere(3, model_of({289}), options, body, {Format::Fp16});
}

TEST_CASE("NaN and both infinities are caught in every precision, with or without clipping") {
  for (const std::size_t multiple : kMultiples) {
    for (const std::optional<double> limit : {std::optional<double>(), std::optional(1.0)}) {
      run_everywhere(2, model_of({5}, multiple), {.max_gradient_norm = limit}, [](Optimizer& optimizer, int rank) {
        const auto before = state_of(optimizer);
        for (const float bad : {std::numeric_limits<float>::quiet_NaN(), kInfinity, -kInfinity, 1e30F}) {
          backward_ending_in(optimizer, rank == 1 ? bad : 1);
          CHECK(optimizer.step().outcome == Outcome::NonFinite);
        }
        CHECK(state_of(optimizer) == before);
      });
    }
  }
}

TEST_CASE("a tiny divisor cannot overflow the moments") {
  run_everywhere(2, model_of({5}), {}, [](Optimizer& optimizer, int /*rank*/) {
    optimizer.backward({{kA, 1}});
    CHECK(optimizer.step({.divisor = 1e-30}).outcome == Outcome::NonFinite);
  });
}

TEST_CASE("endless skipping is an error on all ranks, and a good step ends it") {
  const auto body = [](Optimizer& optimizer, int rank) {
    for (int step = 1; step <= 100; ++step) {
      optimizer.backward({{kA, rank == 0 ? kInfinity : 1}});
      if (step <= 50) {
        CHECK(optimizer.step().outcome == Outcome::NonFinite);
      } else {
        CHECK_FAILS(StalledError, "in a row were skipped, the last because a gradient was not finite",
                    optimizer.step());
      }
    }
    optimizer.backward({{kA, 1}});
    CHECK(optimizer.step() == StepResult{Outcome::Applied, 2, 1, 1});
  };
  run_everywhere(2, model_of({4}), {}, body, {Format::Fp32, Format::Bf16});
}

TEST_CASE("the loss scale backs off, recovers, and gives up at its floor") {
  const AdamOptions options{.loss_scaling = {.initial = 65536, .growth_interval = 4, .hysteresis = 2, .minimum = 1}};
  const auto body = [&](const Setup& setup) {
    run(setup, [&](Rank& rank) {
      const auto optimizer = rank.construct(model_of({40}), options, setup.stage, setup.format);
      optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
      const auto scale_after = [&](float gradient) {
        optimizer->backward({{kA, gradient}});
        optimizer->step();
        return optimizer->loss_scale();
      };
      CHECK(scale_after(kInfinity) == 65536);
      CHECK(scale_after(kInfinity) == 32768);
      for (const float expected : {32768.0F, 32768.0F, 32768.0F, 65536.0F}) CHECK(scale_after(0.25F) == expected);
      for (int halvings = 0; halvings <= 16; ++halvings)
        CHECK(scale_after(kInfinity) == std::ldexp(65536.0F, -halvings));
      CHECK_FAILS(StalledError, "at the minimum loss scale of 1", scale_after(kInfinity));
    });
  };
  for_each_setup({}, body, {Format::Fp16});
}

TEST_CASE("the loss scale stops at its maximum, and is 1 without fp16") {
  const AdamOptions options{.loss_scaling = {.initial = 4, .growth_interval = 1, .maximum = 16}};
  for_each_setup({}, [&](const Setup& setup) {
    run(setup, model_of({4}), options, [&](Optimizer& optimizer, int /*rank*/) {
      for (const float scale : {4.0F, 8.0F, 16.0F, 16.0F}) {
        optimizer.backward({{kA, 1}});
        const StepResult result = optimizer.step();
        CHECK(result.loss_scale == (setup.format == Format::Fp16 ? scale : 1));
        CHECK(result.norm == 2);
      }
    });
  });
}

TEST_CASE("the norm covers the unscaled mean gradient of all groups, with the user's edits") {
  for (const std::size_t multiple : kMultiples) {
    Model model;
    model.add({.name = "a", .shape = {3 * multiple}, .group = 0});
    model.add({.name = "b", .shape = {5 * multiple}, .group = 1});
    model.add({.name = "c", .shape = {multiple}, .unit = 1});
    const AdamOptions options{.groups = {{}, {}}, .max_gradient_norm = 1, .loss_scaling = {.initial = 1024}};
    run_everywhere(3, model, options, [&](Optimizer& optimizer, int rank) {
      const auto backward = [&] {
        Values a(3 * multiple), b(5 * multiple);
        a.front() = rank == 2 ? 9 : 0;
        b.back() = 4;
        const auto pass = optimizer.begin_backward();
        pass->write(kA, a);
        pass->write(kB, b);
        pass->finish();
      };
      backward();
      CHECK(optimizer.step().norm == 5);
      CHECK(optimizer.read(kA, Field::FirstMoment).front() == doctest::Approx(0.06).epsilon(1e-7));
      CHECK(optimizer.read(kB, Field::FirstMoment).back() == doctest::Approx(0.08).epsilon(1e-7));

      backward();
      optimizer.write(kC, Field::Gradient, {12}, multiple - 1);
      CHECK(optimizer.step().norm == 13);
      CHECK(optimizer.steps(kC) == 1);
    });
  }
}

TEST_CASE("reports that are read late, or in any order, are each their own step's") {
  run_everywhere(2, model_of({4}), {}, [](Optimizer& optimizer, int /*rank*/) {
    std::vector<Later<StepResult>> reports;
    for (int step = 1; step <= 11; ++step) {
      optimizer.backward({{kA, static_cast<float>(step)}});
      reports.push_back(optimizer.start_step());
    }
    for (const std::size_t index : {9U, 0U, 10U, 4U})
      CHECK(reports[index]().norm == 2 * static_cast<double>(index + 1));
  });
}

TEST_CASE("a fault that reaches the ranks at different times leaves them in step, and loses no window") {
  run_everywhere(2, model_of({4}), {.max_consecutive_skips = 0}, [](Optimizer& optimizer, int rank) {
    int faults = 0;
    for (int step = 0; step < 8; ++step) {
      optimizer.backward({{kA, step == 0 ? kInfinity : 2}});
      try {
        const auto report = optimizer.start_step();
        if (rank == 0) report();
      } catch (const StalledError&) {
        ++faults;
      }
    }
    CHECK(faults == 1);
    CHECK(optimizer.steps() == 7);
    CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 2 * (1 - std::pow(0.9, 7))));
  });
}

#if defined(__x86_64__)
TEST_CASE("the user's flush-to-zero mode neither changes a result nor is changed") {
  run({.overlap = false}, model_of({64}), {}, [](Optimizer& optimizer, int /*rank*/) {
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    optimizer.backward({{kA, 0x1p-68F}});
    CHECK(optimizer.step().norm == 0x1p-65);
    CHECK(_MM_GET_FLUSH_ZERO_MODE() == _MM_FLUSH_ZERO_ON);
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_OFF);
  });
}
#endif

TEST_CASE("the loss scale in device memory is that of the last verdict") {
  const AdamOptions options{.loss_scaling = {.initial = 4, .growth_interval = 1}};
  for_each_setup({}, [&](const Setup& setup) {
    run(setup, model_of({64}), options, [&](Optimizer& optimizer, int /*rank*/) {
      for (const float scale : {4.0F, 8.0F, 16.0F}) {
        const auto pass = optimizer.begin_backward();
        CHECK(all_equal(pass->read_loss_scale()(), setup.format == Format::Fp16 ? scale : 1));
        pass->claim(kA);
        pass->finish();
        optimizer.start_step();
      }
    });
  });
}

TEST_CASE("discarding a step whose norm has overflowed fp16 lowers the loss scale") {
  run_everywhere(2, model_of({5}), {.loss_scaling = {.initial = 32768, .hysteresis = 1}},
                 [](Optimizer& optimizer, int /*rank*/) {
                   for (int step = 0; step < 5; ++step) {
                     optimizer.backward({{kA, 2}});
                     optimizer.gradient_norm() > 100 ? optimizer.discard_step() : static_cast<void>(optimizer.step());
                   }
                   CHECK(optimizer.loss_scale() == 16384);
                   CHECK(optimizer.steps() == 4);
                   optimizer.backward({{kA, 2}});
                   CHECK(optimizer.gradient_norm() < 100);
                   optimizer.discard_step();
                   CHECK((optimizer.loss_scale() == 16384 && optimizer.steps() == 4));
                 },
                 {Format::Fp16});
}

TEST_CASE("a step in which no tensor has a gradient is skipped, and says why") {
  run_everywhere(2, model_of({5}), {.max_consecutive_skips = 1}, [](Optimizer& optimizer, int rank) {
    optimizer.begin_backward()->finish();
    CHECK(optimizer.step().outcome == Outcome::NoGradient);
    optimizer.begin_backward()->finish();
    CHECK_FAILS(StalledError, "ask for their spans again", optimizer.step());
    rank == 1 ? optimizer.backward({{kA, 1}}) : optimizer.backward({});
    CHECK(optimizer.step().outcome == Outcome::Applied);
    CHECK(optimizer.steps() == 1);
  });
}
