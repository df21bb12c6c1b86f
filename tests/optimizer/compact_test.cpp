#include <numeric>

#include "support/checkpoint_rig.hpp"
#include "support/offloadings.hpp"
#include "support/scenario.hpp"

using namespace testing;

namespace {

Strategy compact_at(Stage stage, Offload offload = Offload::None) { return {stage, Bf16Compact::kFormats, offload}; }

Scenario compact_scenario(std::uint64_t seed) {
  Scenario scenario(seed);
  scenario.is_compact = true;
  return scenario;
}

double mean_of(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

TEST_CASE("compact bits do not depend on stage, device, offload, bucket size or instruction set") {
  std::uint64_t runs = 0;
  for (const int ranks : {1, 3}) {
    Scenario scenario = compact_scenario(600 + runs);
    scenario.model.add({.name = "overflows", .shape = {333}, .unit = 2});
    scenario.overflow_step = 2;
    const Trajectory expected =
        play(scenario, {.stage = Stage::One, .format = Format::Bf16, .ranks = ranks, .isa = Isa::Scalar});
    for (const Stage stage : kStages) {
      std::vector<Offloading> offloadings = offloadings_at(stage);
      offloadings.push_back({Offload::None});
      for (const Offloading& offloading : offloadings) {
        for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
          const Setup setup{.stage = stage,
                            .format = Format::Bf16,
                            .ranks = ranks,
                            .hardware = hardware,
                            .offload = offloading.offload,
                            .seed = ++runs};
          INFO(to_string(setup));
          scenario.options.offload = offloading.options;
          scenario.options.bucket_elements = std::array<std::size_t, 3>{200, 1000, 1 << 20}[runs % 3];
          CHECK(play(scenario, setup, {.pushes = runs % 5 < 2, .peeks = false}).is_identical_to(expected));
        }
      }
    }
  }
  CHECK(runs == 60);
}

TEST_CASE("replicas round their moments alike") {
  const Scenario scenario = compact_scenario(7);
  const Trajectory expected = play(scenario, {.stage = Stage::One, .format = Format::Bf16, .replicas = 2});
  CHECK(play(scenario, {.stage = Stage::Three, .format = Format::Bf16, .replicas = 2, .hardware = Hardware::Device})
            .is_identical_to(expected));
}

TEST_CASE("compact state follows Bf16's as closely as its moments' rounding allows") {
  for (const std::uint64_t seed : {1U, 2U, 3U}) {
    const Trajectory wide = play(Scenario(seed), {.format = Format::Bf16});
    const Trajectory compact = play(compact_scenario(seed), {.format = Format::Bf16});
    CHECK(compact.steps == wide.steps);
    CHECK(compact.masters != wide.masters);
    for (std::size_t tensor = 0; tensor < wide.masters.size(); ++tensor) {
      // Each of the four steps rounds a moment by less than 2^-7 of itself, and moves a weight by 0.02 or less.
      for (std::size_t k = 0; k < wide.second_moments[tensor].size(); ++k) {
        CHECK(std::abs(compact.masters[tensor][k] - wide.masters[tensor][k]) < 4 * 0x1p-7F * 0.02F);
        CHECK(all_near({compact.first_moments[tensor][k]}, wide.first_moments[tensor][k], 4 * 0x1p-7));
        CHECK(all_near({compact.second_moments[tensor][k]}, wide.second_moments[tensor][k], 4 * 0x1p-7));
      }
    }
  }
}

TEST_CASE("split masters keep every bit that is written, and their weights round ties away from zero") {
  Values masters(300), weights;
  for (int index = 0; float& value : masters)
    value = std::array{1 + 0x1p-8F, -1 - 0x1p-8F, 1 + 0x1p-23F}[static_cast<std::size_t>(index++ % 3)];
  for (const float value : masters) weights.push_back(value == masters[2] ? 1 : std::copysign(1 + 0x1p-7F, value));
  for (const Stage stage : {Stage::One, Stage::Three}) {
    for (const Offloading& offloading : offloadings_at(stage)) {
      run({.hardware = Hardware::Device}, [&](Rank& rank) {
        const auto optimizer =
            rank.construct(model_of({300, 300}), {.groups = {{.lr = 0}}, .offload = offloading.options},
                           compact_at(stage, offloading.offload));
        optimizer->initialize([&](TensorId tensor, std::size_t index) { return tensor == kA ? masters[index] : 0; });
        optimizer->write(kB, Field::Master, masters);
        for (int step = 0; step < 2; ++step) {
          for (const TensorId tensor : {kA, kB}) {
            CHECK(optimizer->read(tensor, Field::Master) == masters);
            CHECK(optimizer->working_weights(tensor) == weights);
          }
          optimizer->backward({{kA, 1}});
          optimizer->step();
        }
      });
    }
  }
}

TEST_CASE("a bf16 moment decays at the right rate, with noise that follows the seed and the name but not the order") {
  const auto decayed = [](const std::vector<std::string>& names, std::uint32_t seed) {
    Model model;
    for (const std::string& name : names) model.add({.name = name, .shape = {4000}});
    Values moment;
    run({.ranks = 1}, [&](Rank& rank) {
      const auto optimizer = rank.construct(model, {.rounding_seed = seed}, compact_at(Stage::Two));
      optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
      optimizer->write(names.back(), Field::SecondMoment, Values(4000, 1));
      for (int step = 0; step < 100; ++step) {
        optimizer->backward({{model.find(names.back()), 0}});
        optimizer->step();
      }
      moment = optimizer->read(names.back(), Field::SecondMoment);
    });
    return moment;
  };
  const Values moment = decayed({"a"}, 0);
  CHECK(mean_of(moment) == doctest::Approx(std::pow(0.999, 100)).epsilon(5e-4));
  CHECK(all_near(moment, std::pow(0.999, 100), 0.1));  // noise that repeated each step would leave most at 1
  CHECK((decayed({"b", "a"}, 0) == moment));
  CHECK((decayed({"b"}, 0) != moment));
  CHECK((decayed({"a"}, 1) != moment));
}

TEST_CASE("compact state takes 12 bytes an element over the ranks at stage 3") {
  const MemoryPlan plan = PartitionedOptimizer<Stage::Three, Bf16Compact>::plan(model_of({1 << 20}), 4);
  CHECK(plan.weights + plan.masters + plan.moments + plan.gradient_shard == 12 << 18);
  CHECK(plan.moments == 4 << 18);
  CHECK_FAILS(ConfigError, "split masters need bf16 weights",
              static_cast<void>(AnyOptimizer::plan({.formats = {.splits_masters = true}}, Model(), 1)));
}

TEST_CASE("a compact run resumes bit for bit, and its checkpoints pass to and from the other precisions") {
  Model model = model_of({1001, 7, 300'000});
  model.add({.name = "norm", .shape = {33}, .keep_fp32 = true});
  const TemporaryFolder folder;
  run({.hardware = Hardware::Device}, [&](Rank& rank) {
    const auto loaded = [&](const Strategy& strategy) {
      auto optimizer = rank.construct(model, {}, strategy);
      load_checkpoint(optimizer->real(), folder.path());
      return optimizer;
    };
    const auto first = rank.construct(model, {}, compact_at(Stage::One));
    first->initialize(distinct_value);
    train_step(*first, 0, rank.rank());
    save_checkpoint(first->real(), folder.path());

    const auto resumed = loaded(compact_at(Stage::Three, Offload::Nvme));
    const auto wide = loaded({Stage::Two, Fp32::kFormats});
    for (const Field field : {Field::Master, Field::FirstMoment, Field::SecondMoment})
      CHECK((wide->read(kC, field) == first->read(kC, field)));
    for (Optimizer* each : {first.get(), resumed.get(), wide.get()}) train_step(*each, 2, rank.rank());
    CHECK((snapshot_of(*resumed) == snapshot_of(*first)));

    save_checkpoint(wide->real(), folder.path());
    const auto narrowed = loaded(compact_at(Stage::Two, Offload::Cpu));
    CHECK((narrowed->read(kC, Field::Master) == wide->read(kC, Field::Master)));
    Values rounded = wide->read(kC, Field::SecondMoment);
    for (float& value : rounded) value = round_to(Format::Bf16, value);
    CHECK((narrowed->read(kC, Field::SecondMoment) == rounded));
  });
}

TEST_CASE("a resumed run rounds with the saved seed, unless it loads only the weights") {
  for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
    const TemporaryFolder directory;
    run({.hardware = hardware}, [&](Rank& rank) {
      const auto train = [&](Optimizer& optimizer) {
        for (int step = 0; step < 3; ++step) train_step(optimizer, step, rank.rank());
        return snapshot_of(optimizer);
      };
      const auto first = rank.construct(model_of({500}), {.rounding_seed = 2}, compact_at(Stage::Two));
      first->initialize(distinct_value);
      save_checkpoint(first->real(), directory.path());
      const Snapshot expected = train(*first);
      for (const bool weights_only : {false, true}) {
        const auto second = rank.construct(model_of({500}), {}, compact_at(Stage::Three));
        load_checkpoint(second->real(), directory.path(), {.weights_only = weights_only});
        CHECK((train(*second) == expected) == !weights_only);
        CHECK(Manifest::read(save_checkpoint(second->real(), directory / "next")).rounding_seed.value() ==
              (weights_only ? 0 : 2));
      }
    });
  }
}
