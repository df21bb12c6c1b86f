// Replicas of the shards, and models that are split into parts.
#include <latch>

#include "support/checkpoint_rig.hpp"
#include "support/scenario.hpp"

using namespace testing;

namespace {

/// The backward passes have the gradients 1, 2, 4 and so on, and every turn must see the weights unchanged.
void follow_schedule(Optimizer& optimizer, std::string_view turns) {
  float gradient = 1;
  for (const char turn : turns) {
    if (turn == 'F') {
      for (const TensorId tensor : {kA, kB}) CHECK(all_equal(optimizer.working_weights(tensor), 1));
      continue;
    }
    const auto pass = optimizer.begin_backward();
    for (const TensorId tensor : {kB, kA}) {
      CHECK(all_equal(optimizer.working_weights(tensor), 1));
      pass->write(tensor, Values(64, gradient));
      pass->done(tensor.index);
    }
    pass->finish();
    gradient *= 2;
  }
}

void check_norm_of_parts(Optimizer& optimizer, const Values& gradient, bool is_first) {
  for (const bool has_tied : {false, true}) {
    const auto pass = optimizer.begin_backward();
    pass->write(kA, gradient);
    if (has_tied) pass->write(kB, {12});
    pass->finish();
    if (is_first) CHECK(optimizer.read(kA, Field::Gradient) == gradient);  // which the other part need not do
    CHECK(optimizer.gradient_norm() == (has_tied ? 13 : 5));
    CHECK(optimizer.step().norm == (has_tied ? 13 : 5));
    if (!has_tied)
      CHECK(optimizer.read(kA, Field::FirstMoment)[is_first ? 0 : 1] == doctest::Approx(is_first ? 0.06 : 0.08));
  }
}

}  // namespace

TEST_CASE("hybrid sharding matches the reference, with the same bits at every stage and under offload") {
  std::uint64_t seed = 500;
  for (const auto& [shards, replicas] : {std::pair{1, 2}, {2, 2}, {2, 3}, {3, 2}}) {
    Scenario scenario(++seed);
    scenario.model.add({.name = "overflows", .shape = {333}});
    scenario.overflow_step = 2;
    const Setup plain{.format = kFormats[seed % 3], .ranks = shards, .replicas = replicas};
    const Trajectory expected = play(scenario, plain);
    check_against_reference(scenario, plain, expected);
    for_each_setup(
        plain,
        [&](Setup setup) {
          setup.offload = static_cast<Offload>(++seed % 3);
          CHECK(play(scenario, setup, {.pushes = seed % 5 < 2, .flags_last = seed % 7 < 3, .peeks = seed % 4 == 0})
                    .is_identical_to(expected));
        },
        {plain.format});

    scenario.options.schedule = Schedule::OncePerStep;
    const Setup once{.stage = Stage::One, .ranks = shards, .replicas = replicas, .hardware = Hardware::Device};
    check_against_reference(scenario, once, play(scenario, once));
  }
}

TEST_CASE("replicas start from one model, save it once, and load what any job has saved") {
  const TemporaryFolder folder;
  Snapshot saved;
  run({.stage = Stage::Three, .replicas = 3}, model_of({500, 30}), {}, [&](Optimizer& optimizer, int rank) {
    optimizer.initialize([&](TensorId, std::size_t) { return static_cast<float>(rank); });
    optimizer.write(kB, Field::FirstMoment, Values(30, static_cast<float>(rank)));
    train_step(optimizer, 0, rank);
    const Snapshot own = snapshot_of(optimizer);
    CHECK(Manifest::read(save_checkpoint(optimizer.real(), folder.path(), {.metadata = rank})).metadata ==
          std::vector<Json>{0, 1, 2, 3, 4, 5});
    load_checkpoint(optimizer.real(), folder.path());
    CHECK((snapshot_of(optimizer) == own));
    if (rank == 5) saved = own;
  });
  run({.ranks = 3, .replicas = 2}, model_of({500, 30}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    load_checkpoint(optimizer.real(), folder.path());
    CHECK((snapshot_of(optimizer) == saved));
  });
}

TEST_CASE("replicas talk once a step, however many passes it has") {
  run({.ranks = 1, .replicas = 4}, model_of({1024}), {}, [](Optimizer& optimizer, int /*rank*/) {
    for (int pass = 0; pass < 3; ++pass) optimizer.backward({{kA, 1}});
    CHECK(optimizer.gradient_norm() == 32);
    CHECK_FAILS(UsageError, "comes after the last pass", optimizer.begin_backward());
    optimizer.step();
    CHECK(optimizer.statistics().bytes_sent == 2 * 4096 * 3 / 4);
    CHECK(optimizer.memory_plan().traffic.to_ranks == optimizer.statistics().bytes_sent);
  });
}

TEST_CASE("a failure in any one communicator reaches every rank, and none applies a wrong gradient") {
  for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
    // Rank 5's reduction over its shards, the two collectives over its replicas, and the four rounds of the verdict.
    for (int healthy = 0; healthy < 7; ++healthy) {
      std::atomic<int> left = healthy;
      const auto spy = [&](int rank, const Transfer& transfer) {
        const bool counts = transfer.label.purpose == Purpose::Reduction || transfer.label.purpose == Purpose::Verdict;
        if (rank == 5 && counts && left-- == 0) throw std::runtime_error("the cable is out");
      };
      std::latch all_started(8);
      run({.replicas = 2, .parts = 2, .hardware = hardware, .spy = spy}, model_of({128}), {},
          [&](Optimizer& optimizer, int /*rank*/) {
            const auto lease = optimizer.weights(0);
            optimizer.read(kA, Field::Master);
            all_started.arrive_and_wait();
            CHECK_THROWS_AS(([&] { optimizer.backward({{kA, 1}}), optimizer.step(); }()), Error);
            CHECK(all_equal(lease->read(kA)(), 1));
          });
      CHECK(left < 0);
    }
  }
}

TEST_CASE("pipeline schedules give the result of plain accumulation at every stage") {
  for_each_setup({.parts = 2}, [](const Setup& setup) {
    for (const std::string_view schedule : {"FFFFBBBB", "FFBFBFBB"}) {
      const bool is_once = setup.stage == Stage::One;
      run(setup, model_of({64, 64}),
          {.schedule = is_once ? Schedule::OncePerStep : Schedule::EveryPass, .bucket_elements = 64},
          [&](Optimizer& optimizer, int rank) {
            follow_schedule(optimizer, rank < 2 ? schedule : "FBFBFBFB");  // the last stage always alternates
            CHECK(optimizer.step().norm == 3.75 * 16);
            CHECK(all_near(optimizer.read(kB, Field::FirstMoment), 0.375));
            CHECK(optimizer.statistics().reductions == (is_once ? 2 : 8));
          });
    }
  });
}

TEST_CASE("an overflow in one part skips the step in all, also in a tensor that is outside the norm") {
  for_each_setup({.ranks = 3, .parts = 2},
                 [](const Setup& setup) {
                   for (const bool counts : {true, false}) {
                     Model model;
                     model.add({.name = "a", .shape = {96}, .counts_in_norm = counts});
                     run(setup, model, {.loss_scaling = {.hysteresis = 1}}, [&](Optimizer& optimizer, int rank) {
                       for (int micro = 1; micro <= 4; ++micro) {
                         Values gradient(96, 1);
                         if (rank == 3 && micro == 2) gradient.back() = HUGE_VALF;
                         const auto pass = optimizer.begin_backward();
                         pass->write(kA, gradient);
                         pass->finish();
                       }
                       CHECK(optimizer.step().outcome == Outcome::NonFinite);
                       CHECK((optimizer.loss_scale() == 8 && optimizer.steps(kA) == 0 &&
                              all_equal(optimizer.working_weights(kA), 1)));
                       optimizer.backward({{kA, 1}});
                       CHECK(optimizer.step().norm == doctest::Approx(counts ? std::sqrt(192.0) : 0).epsilon(1e-15));
                     });
                   }
                 },
                 {Format::Fp16});
}

TEST_CASE("the norm covers every part, and a tensor that two parts hold counts once") {
  for (const int replicas : {1, 2}) {
    for_each_setup({.ranks = 3, .replicas = replicas, .parts = 2}, [](const Setup& setup) {
      run(setup, [&](Rank& rank) {
        const bool is_first = rank.rank() < 3 * setup.replicas;
        const Values gradient = is_first ? Values{3, 0, 0} : Values{0, 4, 0, 0, 0};
        Model model = model_of({gradient.size()});
        model.add({.name = "tied", .shape = {1}, .counts_in_norm = is_first});
        const auto optimizer = rank.construct(
            model,
            {.groups = {{.lr = is_first ? 1.0 : 2.0}}, .max_gradient_norm = 1.0, .loss_scaling = {.initial = 1024}},
            setup.stage, setup.format);
        optimizer->initialize(distinct_value);
        check_norm_of_parts(*optimizer, gradient, is_first);
      });
    });
  }
}

TEST_CASE("parts that disagree about the divisor or the clipping are told so") {
  run({.parts = 2}, [](Rank& rank) {
    const double part = rank.rank() < 2 ? 1 : 2;
    CHECK_FAILS(MismatchError, "max_gradient_norm is 1 on rank 0 and 2 on rank 2",
                rank.construct(model_of({4}), {.max_gradient_norm = part}, Stage::One, Format::Fp32));
    const auto optimizer = rank.construct(model_of({4}), {}, Stage::One, Format::Fp32);
    optimizer->initialize(distinct_value);
    optimizer->backward({{kA, 1}}, {.weight = part});
    CHECK_FAILS(MismatchError, "replicas or parts of the model have different", optimizer->step());
    optimizer->backward({{kA, 1}}, {.weight = part});
    CHECK(optimizer->step({.divisor = 2}).norm == std::sqrt(8.0));
  });
}
