#include "support/checks.hpp"

using namespace testing;

namespace {

/// Every stage, precision and device under the default schedule, and stage 1 under the other too.
void run_on_both_schedules(int ranks, const std::vector<std::size_t>& sizes,
                           const std::function<void(Optimizer&, int rank)>& body) {
  for (const std::size_t multiple : kMultiples) {
    const Model model = model_of(sizes, multiple);
    for_each_setup({.ranks = ranks}, [&](const Setup& setup) {
      run(setup, model, {.bucket_elements = 512}, body);
      if (setup.stage == Stage::One)
        run(setup, model, {.schedule = Schedule::OncePerStep, .bucket_elements = 512}, body);
    });
  }
}

}  // namespace

TEST_CASE("micro-batches add up in every window, the first included") {
  run_on_both_schedules(2, {10}, [](Optimizer& optimizer, int /*rank*/) {
    for (int window = 0; window < 3; ++window) {
      CHECK_FAILS(UsageError, "finds no gradient", optimizer.read(kA, Field::Gradient));
      for (const float value : {1.0F, 2.0F, 4.0F, 8.0F})
        optimizer.backward({{kA, value}}, {.last = value == 8 && window == 1});
      CHECK(all_equal(optimizer.read(kA, Field::Gradient), 3.75));
      const auto elements = static_cast<double>(optimizer.model().elements(kA));
      CHECK(optimizer.step().norm == doctest::Approx(3.75 * std::sqrt(elements)).epsilon(1e-12));
    }
  });
}

TEST_CASE("the last micro-batch reaches the reduction, also as a tensor's first gradient") {
  run_on_both_schedules(2, {10, 10}, [](Optimizer& optimizer, int rank) {
    for (int micro = 0; micro < 3; ++micro) optimizer.backward({{kA, 0}});
    const float value = rank == 1 ? 8 : 0;
    optimizer.backward({{kA, value}, {kB, value}}, {.last = true});
    optimizer.step();
    CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 0.1));
    CHECK(all_near(optimizer.read(kB, Field::FirstMoment), 0.1));
  });
}

TEST_CASE("the divisor is the sum of the passes' weights") {
  SUBCASE("on one rank") {
    run_on_both_schedules(1, {10}, [](Optimizer& optimizer, int /*rank*/) {
      optimizer.backward({{kA, 4}}, {.weight = 1});
      optimizer.backward({{kA, 24}}, {.weight = 3});
      CHECK(all_equal(optimizer.read(kA, Field::Gradient), 7));
    });
  }
  SUBCASE("over ranks") {
    run_on_both_schedules(2, {10}, [](Optimizer& optimizer, int rank) {
      rank == 0 ? optimizer.backward({{kA, 4}}, {.weight = 1}) : optimizer.backward({{kA, 24}}, {.weight = 3});
      optimizer.step();
      CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 0.7));
    });
  }
  SUBCASE("in a short window") {
    run_on_both_schedules(2, {10}, [](Optimizer& optimizer, int /*rank*/) {
      for (const int passes : {4, 3}) {
        for (int pass = 0; pass < passes; ++pass) optimizer.backward({{kA, 6}});
        CHECK(all_equal(optimizer.read(kA, Field::Gradient), 6));
        optimizer.step();
      }
    });
  }
  SUBCASE("unless the step is given one") {
    run_on_both_schedules(2, {10}, [](Optimizer& optimizer, int /*rank*/) {
      optimizer.backward({{kA, 20}});
      const double norm = optimizer.gradient_norm({.divisor = 8});
      CHECK(optimizer.step({.divisor = 8}).norm == norm);
      CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 0.5));
    });
  }
}

TEST_CASE("a step with no weight is a reported skip") {
  run_on_both_schedules(2, {10}, [](Optimizer& optimizer, int /*rank*/) {
    const StepResult skipped{Outcome::ZeroWeight, 0, optimizer.loss_scale(), 0};
    optimizer.backward({{kA, 1}}, {.weight = 0});
    CHECK(optimizer.step() == skipped);
    CHECK(optimizer.step() == skipped);  // no pass at all
    optimizer.backward({{kA, 1}});
    CHECK(optimizer.step({.divisor = 0}) == skipped);
    CHECK(all_equal(optimizer.read(kA, Field::Master), 1));
  });
}

TEST_CASE("no sum over micro-batches is rounded to 16 bits") {
  for (const Schedule schedule : {Schedule::EveryPass, Schedule::OncePerStep}) {
    run({.stage = Stage::One, .format = Format::Bf16}, model_of({70}), {.schedule = schedule},
        [](Optimizer& optimizer, int) {
          optimizer.backward({{kA, 1}});
          for (int micro = 0; micro < 256; ++micro) optimizer.backward({{kA, 0x1p-9F}}, {.weight = 0});
          CHECK(all_equal(optimizer.read(kA, Field::Gradient), 1.5));
        });
  }
}

TEST_CASE("no sum over ranks is rounded to 16 bits") {
  run_everywhere(8, model_of({300}), {}, [](Optimizer& optimizer, int rank) {
    optimizer.backward({{kA, rank == 0 ? 256 : 1}});
    CHECK(all_equal(optimizer.read(kA, Field::Gradient), 32.875));
  });
}

TEST_CASE("once a step, each bucket is reduced once, and `last` starts that early") {
  for (const bool flags_last : {false, true}) {
    const AdamOptions options{.schedule = Schedule::OncePerStep, .bucket_elements = 64};
    run({.stage = Stage::One}, model_of({128, 64}), options, [&](Optimizer& optimizer, int /*rank*/) {
      for (int micro = 1; micro <= 4; ++micro) optimizer.backward({{kA, 1}}, {.last = flags_last && micro == 4});
      CHECK(optimizer.statistics().reductions == (flags_last ? 3 : 0));
      optimizer.step();
      CHECK(optimizer.statistics().reductions == 3);
    });
  }
}

TEST_CASE("the norm can be read before the step, and the step discarded") {
  run_on_both_schedules(2, {4}, [](Optimizer& optimizer, int rank) {
    const double root = std::sqrt(static_cast<double>(optimizer.model().elements(kA)));
    const float scale = optimizer.loss_scale();
    optimizer.backward({{kA, 100}}, {.last = rank == 0});
    CHECK(optimizer.gradient_norm() == doctest::Approx(100 * root));
    optimizer.discard_step();
    optimizer.backward({{kA, 50}}, {.last = rank == 1});
    optimizer.discard_step();
    CHECK(all_equal(optimizer.read(kA, Field::Master), 1));

    optimizer.backward({{kA, 3}});
    const double norm = optimizer.gradient_norm();
    CHECK(optimizer.step() == StepResult{Outcome::Applied, norm, scale, 1});
    CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 0.3));
  });
}

TEST_CASE("a pass that an exception left unfinished is dropped by discard_step") {
  run_on_both_schedules(2, {4, 4}, [](Optimizer& optimizer, int rank) {
    auto pass = optimizer.begin_backward({.last = true});
    pass->write(kB, Values(optimizer.model().elements(kB), 100));
    if (rank == 0) pass->finish();
    pass.reset();
    if (rank == 1) CHECK_FAILS(UsageError, "step is called during a backward pass", optimizer.step());
    optimizer.discard_step();
    optimizer.backward({{kA, 3}});
    optimizer.step();
    CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 0.3));
    CHECK(optimizer.steps(kB) == 0);
  });
}

TEST_CASE("a lone rank's gradient is the same whether or not the update reads it in place") {
  // A first pass is left in its buffers if it is flagged last, or if the step before had only one.
  const std::vector<std::vector<float>> windows{{1}, {2}, {4, 8}, {1, 2}, {4}, {8}, {2}};
  run_everywhere(1, model_of({100, 70}), {.groups = {{.beta1 = 0}}, .bucket_elements = 64},
                 [&](Optimizer& optimizer, int /*rank*/) {
                   std::vector<Later<StepResult>> steps;
                   for (const std::vector<float>& passes : windows) {
                     for (const float gradient : passes)
                       optimizer.backward({{kA, gradient}}, {.last = steps.size() == 4});
                     if (steps.size() == 5)
                       optimizer.write(kA, Field::Gradient, Values(100, optimizer.read(kA, Field::Gradient)[0] / 2));
                     steps.push_back(optimizer.start_step());
                   }
                   optimizer.backward({{kA, 64}});  // must not reach the step that is still pending
                   for (std::size_t step = 0; const double mean : {1.0, 2.0, 6.0, 1.5, 4.0, 4.0, 2.0})
                     CHECK(steps[step++]().norm == 10 * mean);
                   CHECK(all_equal(optimizer.read(kA, Field::FirstMoment), 2));
                 });
}

TEST_CASE("a single rank's only pass takes no gradient buffer at stages 2 and 3, in any order") {
  for (const Stage stage : {Stage::Two, Stage::Three}) {
    const AdamOptions options{
        .groups = {{.beta1 = 0}}, .bucket_elements = 64, .buffers = {.open_units = 1, .max_extra_bytes = 0}};
    run({.stage = stage, .format = Format::Bf16, .ranks = 1, .hardware = Hardware::Device}, model_of({64, 64, 64}),
        options, [&](Optimizer& optimizer, int /*rank*/) {
          const auto pass = optimizer.begin_backward({.last = true});
          for (float value = 1; const TensorId tensor : {kA, kB, kC}) pass->write(tensor, Values(64, value++));
          pass->finish();
          optimizer.step();
          for (float value = 1; const TensorId tensor : {kA, kB, kC})
            CHECK(all_equal(optimizer.read(tensor, Field::FirstMoment), value++));
        });
  }
}
