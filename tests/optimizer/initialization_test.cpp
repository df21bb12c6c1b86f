#include <numeric>
#include <random>

#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"

using namespace testing;

namespace {

Values draw_values(const Distribution& distribution, std::uint64_t seed, const char* name, std::size_t count) {
  Values values(count);
  distribution.fill(seed, name, 0, values);
  return values;
}

double get_mean_product(const Values& left, const Values& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0) / static_cast<double>(left.size());
}

void fill_from(std::mt19937& generator, std::span<float> values) {
  for (float& value : values) value = static_cast<float>(generator()) * 0x1p-32F;
}

void run_uninitialized(const Setup& setup, const Model& model,
                       const std::function<void(AnyOptimizer&, int rank)>& body) {
  run(setup, [&](Rank& rank) {
    body(rank.construct(model, {.bucket_elements = 512}, setup.stage, setup.format)->real(), rank.rank());
  });
}

}  // namespace

TEST_CASE("distributions have their moments, and are independent between seeds, names and adjacent elements") {
  constexpr std::size_t kCount = 100'000;
  const Values ones(kCount, 1), normal = draw_values(Distribution::normal(0, 1), 1, "a", kCount);
  CHECK(std::abs(get_mean_product(normal, ones)) < 0.015);
  CHECK(get_mean_product(normal, normal) == doctest::Approx(1).epsilon(0.01));
  CHECK(std::ranges::count_if(normal, [](float value) { return std::abs(value) > 2; }) ==
        doctest::Approx(4550).epsilon(0.05));
  CHECK(std::abs(get_mean_product(Values(normal.begin() + 1, normal.end()), normal)) < 0.015);
  CHECK(std::abs(get_mean_product(normal, draw_values(Distribution::normal(0, 1), 2, "a", kCount))) < 0.015);
  CHECK(std::abs(get_mean_product(normal, draw_values(Distribution::normal(0, 1), 1, "b", kCount))) < 0.015);
  CHECK(draw_values(Distribution::normal(3, 0.5), 1, "a", 1)[0] == doctest::Approx(3 + 0.5 * normal[0]));

  const Values uniform = draw_values(Distribution::uniform(-1, 3), 1, "a", kCount);
  CHECK((std::ranges::min(uniform) >= -1 && std::ranges::min(uniform) < -0.999));
  CHECK((std::ranges::max(uniform) <= 3 && std::ranges::max(uniform) > 2.999));
  CHECK(get_mean_product(uniform, ones) == doctest::Approx(1).epsilon(0.01));
  CHECK(all_equal(draw_values(Distribution::constant(-2), 1, "a", 3), -2));

  Values from_odd_index(4);
  Distribution::normal(0, 1).fill(1, "a", 7, from_odd_index);
  CHECK(from_odd_index == Values(normal.begin() + 7, normal.begin() + 11));
  CHECK_FAILS(ConfigError, "the standard deviation is -1", Distribution::normal(0, -1));
  CHECK_FAILS(ConfigError, "the upper bound is 0, but must be at least 1", Distribution::uniform(1, 0));
}

TEST_CASE("make_initializer gives the same model at any world size") {
  const Model model = model_of({1001, 70});
  const auto choose = [](const TensorSpec& spec) {
    return spec.name == "a" ? Distribution::normal(0, 0.02) : Distribution::uniform(-1, 1);
  };
  for (const int ranks : kWorldSizes) {
    run_uninitialized({.ranks = ranks}, model, [&](AnyOptimizer& optimizer, int /*rank*/) {
      optimizer.initialize(make_initializer(model, 42, choose));
      CHECK(optimizer.read(kA, Field::Master) == draw_values(choose(model[kA]), 42, "a", 1001));
      CHECK(optimizer.read(kB, Field::Master) == draw_values(choose(model[kB]), 42, "b", 70));
    });
  }
}

TEST_CASE("a seeded generator that would repeat in every shard is refused on every rank") {
  run_uninitialized({}, model_of({1024}), [](AnyOptimizer& optimizer, int rank) {
    constexpr const char* kMessage = "as a seeded generator does; use make_initializer";
    std::mt19937 generator(42);
    const auto draw = [&](TensorId, std::size_t, std::span<float> values) { fill_from(generator, values); };
    CHECK_FAILS(UsageError, kMessage, optimizer.initialize(draw));
    CHECK_FAILS(UsageError, kMessage,
                optimizer.initialize([&](TensorId tensor, std::size_t first, std::span<float> values) {
                  generator.seed(42);
                  draw(tensor, first, values);
                }));
    // A seed for each rank, and a periodic function, are no mistakes.
    generator.seed(static_cast<unsigned>(rank));
    optimizer.initialize(draw);
    optimizer.initialize([](TensorId, std::size_t first, std::span<float> values) {
      for (float& value : values) value = static_cast<float>(first++ % 4);
    });
    CHECK(optimizer.read(kA, Field::Master)[1023] == 3);
  });
}

TEST_CASE("a seeded generator is refused although a small tensor shifts one rank's draws") {
  run_uninitialized({}, model_of({10, 4096}), [](AnyOptimizer& optimizer, int /*rank*/) {
    std::mt19937 generator(42);
    CHECK_FAILS(
        UsageError, R"(a range of "b" the values of another range)",
        optimizer.initialize([&](TensorId, std::size_t, std::span<float> values) { fill_from(generator, values); }));
  });
}

TEST_CASE("rank 0's values reach every shard and replica, and no other rank is asked") {
  Values expected(1101 + 70);
  std::mt19937 reference(42);
  fill_from(reference, expected);
  for (const auto& [ranks, replicas] : {std::pair(1, 1), std::pair(3, 1), std::pair(1, 2), std::pair(2, 2)}) {
    for_each_setup({.ranks = ranks, .replicas = replicas},
                   [&](const Setup& setup) {
                     run_uninitialized(setup, model_of({1101, 70}), [&](AnyOptimizer& optimizer, int rank) {
                       std::mt19937 generator(42);
                       optimizer.initialize_from_rank_zero([&](TensorId, std::size_t, std::span<float> values) {
                         CHECK(rank == 0);
                         fill_from(generator, values);
                       });
                       CHECK(optimizer.read(kA, Field::Master) == Values(expected.begin(), expected.begin() + 1101));
                       CHECK(optimizer.read(kB, Field::Master) == Values(expected.begin() + 1101, expected.end()));
                     });
                   },
                   {Format::Bf16});
  }
}

TEST_CASE("a weight that overflows fp16 is refused by initialize and write, unless its tensor is kept in fp32") {
  Model model = model_of({3});
  model.add({.name = "b", .shape = {3}, .frozen = true});
  model.add({.name = "c", .shape = {3}, .keep_fp32 = true});
  run({.format = Format::Fp16, .ranks = 1}, model, {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.write(kC, Field::Master, Values(3, 1e5));
    optimizer.write(kA, Field::SecondMoment, Values(3, 1e5));
    for (const TensorId tensor : {kA, kB}) {
      optimizer.write(tensor, Field::Master, Values(3, 65519));
      CHECK_FAILS(UsageError, "too large for fp16", optimizer.write(tensor, Field::Master, {1, 1, -65520}));
      CHECK(all_equal(optimizer.working_weights(tensor), 65504));
    }
    const auto fill = [](TensorId, std::size_t, std::span<float> values) { values.back() = 1e5; };
    CHECK_FAILS(UsageError, R"(element 2 of "a" cannot be set)", optimizer.real().initialize(fill));
    CHECK_FAILS(UsageError, "too large for fp16", optimizer.real().initialize_from_rank_zero(fill));
  });
}
