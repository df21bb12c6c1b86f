#include "support/checks.hpp"
#include "support/scenario.hpp"

using namespace testing;

TEST_CASE("random models match the double-precision reference") {
  std::uint64_t seed = 0;
  for (const int ranks : kWorldSizes) {
    for_each_setup({.ranks = ranks}, [&](const Setup& setup) {
      CAPTURE(seed);
      const Scenario scenario(seed);
      const Delivery delivery{.pushes = seed % 5 < 2, .shuffles = seed % 7 < 3, .flags_last = seed % 11 < 5};
      check_against_reference(scenario, setup, play(scenario, setup, delivery));
      ++seed;
    });
  }
  CHECK(seed == 90);
}

TEST_CASE("once a step, ranks may run different numbers of passes, or none") {
  std::uint64_t seed = 100;
  for (const int ranks : kWorldSizes) {
    for (const Format format : kFormats) {
      Scenario scenario(++seed);
      scenario.options.schedule = Schedule::OncePerStep;
      const Setup host{.stage = Stage::One, .format = format, .ranks = ranks};
      INFO(to_string(host), ", scenario ", seed);
      const Trajectory expected = play(scenario, host);
      check_against_reference(scenario, host, expected);

      Setup adversarial = host;
      adversarial.hardware = Hardware::Device;
      adversarial.seed = seed;
      scenario.options.bucket_elements = 1;
      CHECK(
          play(scenario, adversarial, {.pushes = true, .flags_last = false, .peeks = false}).is_identical_to(expected));
    }
  }
  CHECK(seed == 115);
}

TEST_CASE("bits do not depend on stage, device, bucket size, buffers, overlap or how gradients arrive") {
  std::uint64_t runs = 0;
  for (const int ranks : kWorldSizes) {
    for (const Format format : kFormats) {
      Scenario scenario(200 + runs);
      const Trajectory expected =
          play(scenario, {.stage = Stage::One, .format = format, .ranks = ranks, .overlap = false});
      const auto check_variant = [&](Setup setup) {
        setup.seed = ++runs;
        scenario.options.bucket_elements = std::array<std::size_t, 4>{1, 333, 1000, 1 << 20}[runs % 4];
        scenario.options.buffers = {.open_units = 1 + runs % 2, .leased_units = 1, .prefetch_units = runs % 3};
        const Delivery delivery{
            .pushes = runs % 5 < 2, .shuffles = runs % 7 < 3, .flags_last = runs % 11 < 5, .peeks = runs % 13 < 4};
        CAPTURE(runs);
        CHECK(play(scenario, setup, delivery).is_identical_to(expected));
      };
      for_each_setup({.ranks = ranks}, check_variant, {format});
    }
  }
  CHECK(runs == 90);
}

TEST_CASE("bits do not depend on the thread count or the instruction set") {
  // Large enough for kernels to be split among threads, beside a tensor with fewer elements than threads.
  Scenario scenario(1, model_of({3, 300'003}));
  scenario.options.bucket_elements = 1 << 20;
  const Isa best = CpuFeatures::detect().best_isa();
  if (best != Isa::Avx512) MESSAGE("skipped for instruction sets above ", std::string(name_of(best)));
  for (const Format format : {Format::Fp32, Format::Bf16}) {
    const Trajectory expected = play(scenario, {.format = format, .isa = Isa::Scalar}, {.peeks = false});
    for (const auto& [threads, isa] : {std::pair{2, Isa::Scalar}, {3, Isa::Avx2}, {7, Isa::Avx512}}) {
      const Setup setup{.format = format, .threads = threads, .isa = CpuFeatures::detect().can_run(isa) ? isa : best};
      CHECK(play(scenario, setup, {.pushes = true, .peeks = false}).is_identical_to(expected));
    }
  }
}

TEST_CASE("an overflow on one rank skips the step on all, and leaves no residue") {
  std::uint64_t seed = 300;
  for (const int ranks : kWorldSizes) {
    for_each_setup({.ranks = ranks}, [&](const Setup& setup) {
      Scenario scenario(++seed, model_of({5, 700, 90}));
      scenario.overflow_step = 2;
      scenario.has_gradient_in_every_step = true;
      const Trajectory trajectory = play(scenario, setup);
      check_against_reference(scenario, setup, trajectory);
      CHECK(trajectory.steps[3].steps == 3);
      CHECK(trajectory.steps[3].loss_scale == (setup.format == Format::Fp16 ? 256 : 1));  // doubled, then halved
      // The forward passes before and after the skipped step.
      CHECK(std::equal(&trajectory.weights_seen[6], &trajectory.weights_seen[9], &trajectory.weights_seen[9]));
    });
  }
  CHECK(seed == 390);
}
