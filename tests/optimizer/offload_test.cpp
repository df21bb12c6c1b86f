#include "support/checks.hpp"
#include "support/offloadings.hpp"
#include "support/scenario.hpp"

using namespace testing;

namespace {

/// Calls `body` for every stage and way to offload on the device, and for a file beside the host.
std::size_t for_each_offloading(Setup setup, const std::function<void(const Setup&, const OffloadOptions&)>& body) {
  std::size_t count = 0;
  for (const Stage stage : kStages) {
    const auto run_one = [&](Hardware hardware, const Offloading& offloading) {
      setup.stage = stage;
      setup.hardware = hardware;
      setup.offload = offloading.offload;
      ++setup.seed;
      INFO(to_string(setup), ", on a GPU ", offloading.options.update_on == Processor::Gpu, ", weights ",
           offloading.options.weights);
      body(setup, offloading.options);
      ++count;
    };
    for (const Offloading& offloading : offloadings_at(stage)) run_one(Hardware::Device, offloading);
    run_one(Hardware::Host, {Offload::Nvme});
  }
  return count;
}

}  // namespace

TEST_CASE("bits do not depend on offload, with any number of micro-batches and an overflow in mid-window") {
  std::uint64_t seed = 0, runs = 0;
  for (const Format format : kFormats) {
    for (const std::size_t passes : {1U, 2U, 4U}) {
      Scenario scenario(400 + ++seed);
      scenario.model.add({.name = "overflows", .shape = {333}, .unit = 2});
      scenario.passes = passes;
      scenario.overflow_step = 2;
      const Setup plain{.format = format, .ranks = static_cast<int>(1 + (seed + seed / 3) % 3), .seed = seed};
      const Trajectory expected = play(scenario, plain);
      check_against_reference(scenario, plain, expected);
      runs += for_each_offloading(plain, [&](const Setup& setup, const OffloadOptions& options) {
        scenario.options.offload = options;
        scenario.options.offload.buffers = 1 + setup.seed % 4;
        scenario.options.offload.pin_memory = setup.seed % 5 != 0;
        CHECK(play(scenario, setup, {.pushes = setup.seed % 3 == 0, .peeks = setup.seed % 7 < 2})
                  .is_identical_to(expected));
      });
    }
  }
  CHECK(runs == 9 * 15);
}

TEST_CASE("offload works once a step too") {
  Scenario scenario(5);
  scenario.options.schedule = Schedule::OncePerStep;
  const Trajectory expected = play(scenario, {.stage = Stage::One, .format = Format::Bf16});
  for (const Offloading& offloading : offloadings_at(Stage::One)) {
    scenario.options.offload = offloading.options;
    CHECK(
        play(scenario,
             {.stage = Stage::One, .format = Format::Bf16, .hardware = Hardware::Device, .offload = offloading.offload})
            .is_identical_to(expected));
  }
}

TEST_CASE("offload adds up the micro-batches of every window, the first included") {
  for (const std::size_t multiple : kMultiples) {
    for_each_offloading({}, [&](const Setup& setup, const OffloadOptions& options) {
      run(setup, model_of({10}, multiple), {.bucket_elements = 128, .offload = options},
          [&](Optimizer& optimizer, int /*rank*/) {
            for (int window = 0; window < 3; ++window) {
              for (const float gradient : {1.0F, 2.0F, 4.0F, 8.0F}) optimizer.backward({{kA, gradient}});
              CHECK(all_equal(optimizer.read(kA, Field::Gradient), 3.75));
              CHECK(optimizer.step().norm == doctest::Approx(3.75 * std::sqrt(10 * multiple)));
            }
          });
    });
  }
}

TEST_CASE("a tensor larger than the fewest and smallest buffers gives the result of one large bucket") {
  Scenario scenario(2, model_of({10, 1000, 10}));
  scenario.options.bucket_elements = 1 << 20;
  const Trajectory expected = play(scenario, {.format = Format::Bf16});
  scenario.options.bucket_elements = 64;
  for_each_offloading({.format = Format::Bf16}, [&](const Setup& setup, const OffloadOptions& options) {
    scenario.options.offload = options;
    scenario.options.offload.buffers = 1;
    CHECK(play(scenario, setup).is_identical_to(expected));
  });
}

TEST_CASE("offloaded state can be edited, and stale masters never undo a weight load") {
  for (const Format format : {Format::Fp32, Format::Bf16}) {
    for_each_offloading({.format = format}, [&](const Setup& setup, const OffloadOptions& options) {
      run(setup, model_of({3000}), {.groups = {{.lr = 0, .beta1 = 0.5}}, .bucket_elements = 2560, .offload = options},
          [&](Optimizer& optimizer, int /*rank*/) {
            optimizer.backward({{kA, 1}});
            optimizer.start_step();
            optimizer.write(kA, Field::Master, Values(3000, 5));
            optimizer.write(kA, Field::FirstMoment, Values(2000, 3), 999);
            optimizer.backward({{kA, 1}});
            optimizer.write(kA, Field::Gradient, Values(3000, 7));
            CHECK(optimizer.step().norm == doctest::Approx(7 * std::sqrt(3000)));
            CHECK(all_equal(optimizer.working_weights(kA), 5));
            CHECK(all_equal(optimizer.read(kA, Field::Master), 5));
            Values expected(3000, 3.75);
            std::fill_n(&expected[999], 2000, 5.0F);
            CHECK(optimizer.read(kA, Field::FirstMoment) == expected);
            optimizer.backward({{kA, 1}});  // and it is destroyed with this under way
          });
    });
  }
}

TEST_CASE("offload that cannot work is refused at construction") {
  run({.hardware = Hardware::Device}, [](Rank& rank) {
    const auto construct = [&](Offload offload, const OffloadOptions& options) {
      rank.construct(model_of({10}), {.offload = options}, Stage::Two, Format::Bf16, offload);
    };
    CHECK_FAILS(ConfigError, "offload.buffers is 0", construct(Offload::Cpu, {.buffers = 0}));
    CHECK_FAILS(ConfigError, "threads is 0", construct(Offload::Cpu, {.threads = 0}));
    CHECK_FAILS(ConfigError, "offload.weights moves weight shards, so it needs Stage::Three",
                construct(Offload::Cpu, {.weights = true}));
    CHECK_FAILS(ConfigError, "NvmeOffload updates on the CPU", construct(Offload::Nvme, {.update_on = Processor::Gpu}));
    CHECK_FAILS(MismatchError, "the offload policy is none on rank 0 and cpu",
                construct(rank.rank() == 0 ? Offload::None : Offload::Cpu, {}));
    CHECK_FAILS(IoError, "on rank 1, cannot create no such folder/shardopt-swap-",
                construct(Offload::Nvme, {.directory = rank.rank() == 0 ? "." : "no such folder"}));
    construct(Offload::Nvme, {});
  });
}
