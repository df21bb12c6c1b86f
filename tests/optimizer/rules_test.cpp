#include "support/checkpoint_rig.hpp"
#include "support/own_rule.hpp"
#include "support/reference.hpp"

using namespace testing;

TEST_CASE("Sgd and Lion follow their recorded references, with the same bits everywhere") {
  const Json record = Json::parse(std::ifstream("tests/fixtures/rules.json"));
  for (std::size_t index = 0; index < 4; ++index) {
    const Json& recorded = record["cases"][index];
    CAPTURE(index);
    AnyOptions options{.loss_scaling = {.initial = 16}};
    for (const auto& [name, value] : recorded["settings"].items()) options.groups[0].set(name, value);
    const RuleKind rule = StrategyNames{.rule = recorded["rule"].get_ref<const std::string&>()}.parse().rule;
    std::vector<Values> results;
    for_each_setup({}, [&](Setup setup) {
      setup.isa = std::min(static_cast<Isa>(results.size() / 2 % 3), CpuFeatures::detect().best_isa());
      run(setup, [&](Rank& rank) {
        const Strategy strategy{setup.stage, {setup.format, setup.format}, static_cast<Offload>(setup.seed / 3), rule};
        const auto optimizer = rank.construct(strategy, model_of({101}), options);
        optimizer->initialize([&](TensorId, std::size_t element) { return record["initial"][element].get<float>(); });
        for (const Json& gradient : record["gradients"]) {
          const auto pass = optimizer->begin_backward();
          pass->write(kA, gradient);
          pass->finish();
          optimizer->step();
        }
        CHECK_FAILS(UsageError, "the rule keeps only 1 moments", optimizer->read(kA, Field::SecondMoment));
        if (const Values masters = optimizer->read(kA, Field::Master); rank.rank() == 0) results.push_back(masters);
      });
    });
    CHECK(relative_error(results[0], recorded["weights"]) < 2e-6);
    CHECK(std::count(results.begin(), results.end(), results[0]) == 18);
  }
}

TEST_CASE("a rule of the user's own follows its reference, with the same bits in every instruction set") {
  const Values scalar = train_with_own_rule<HostDevice>({.isa = Isa::Scalar});
  CHECK(relative_error(scalar, Json::parse(std::ifstream("tests/fixtures/rules.json"))["cases"][4]["weights"]) < 2e-6);
  for (const Isa isa : {Isa::Avx2, Isa::Avx512})
    CHECK(train_with_own_rule<HostDevice>({.isa = std::min(isa, CpuFeatures::detect().best_isa())}) == scalar);
}

TEST_CASE("a choice at run time that makes no sense is refused by name") {
  CHECK_FAILS(ConfigError, R"(the precision is "fp8", but must be fp32, bf16, fp16 or bf16-compact)",
              static_cast<void>(StrategyNames{.precision = "fp8"}.parse()));
  CHECK_FAILS(ConfigError, "the stage is 258", static_cast<void>(StrategyNames{.stage = 258}.parse()));
  CHECK_FAILS(ConfigError, R"(no rule has a setting named "rate")", AnyGroup().set("rate", 1));
  CHECK_FAILS(ConfigError, "nesterov is 0.5, but must be 0 or 1", AnyGroup().set("nesterov", 0.5));
  const TemporaryFolder folder;
  run({}, [&](Rank& rank) {
    CHECK_FAILS(ConfigError, "the rule sgd has no setting beta1",
                rank.construct({.rule = RuleKind::Sgd}, model_of({1}), {.groups = {{.beta1 = 0.5}}}));
    const auto lion = rank.construct({.rule = RuleKind::Lion}, model_of({1}), {});
    CHECK((lion->real().group(0).beta2 == 0.99 && !lion->real().group(0).eps));
    lion->initialize(distinct_value);
    save_checkpoint(lion->real(), folder.path());
    load_checkpoint(lion->real(), folder.path());
    CHECK_FAILS(CheckpointError, R"(the rule "lion", not of "sgd")",
                load_checkpoint(rank.construct({.rule = RuleKind::Sgd}, model_of({1}), {})->real(), folder.path()));
  });
}

namespace {

template <class AnyClass>
void step_with_gradient(AnyClass& optimizer, float gradient) {
  auto pass = optimizer.begin_backward();
  pass.push(kA, Values{gradient});
  pass.finish();
  optimizer.step();
}

void fill_with_one(TensorId /*tensor*/, std::size_t /*first*/, std::span<float> values) { values[0] = 1; }

}  // namespace

TEST_CASE("set_group keeps the settings that it is not given, in both optimizer classes") {
  const auto train = [](auto&& optimizer) {
    optimizer.initialize(fill_with_one);
    optimizer.set_group(0, {.lr = 0.5});
    for (const float gradient : {1.0F, -0.25F}) step_with_gradient(optimizer, gradient);
    CHECK(optimizer.read(kA, Field::Master)[0] == doctest::Approx(0.216246814).epsilon(1e-6));
    CHECK_FAILS(ConfigError, "the rule adam has no setting momentum", optimizer.set_group(0, {.lr = 9, .momentum = 1}));
    auto whole = optimizer.group(0);
    CHECK(whole.lr == 0.5);
    whole.beta1 = 0.25;
    optimizer.set_group(0, whole);
    CHECK((optimizer.group(0).beta1 == 0.25 && optimizer.group(0).beta2 == 0.95));
  };
  run_ranks(2, [&](auto& comm) {
    train(PartitionedOptimizer<Stage::Two, Fp32>(
        model_of({1}), comm, {.groups = {{.beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.1}}}));
    train(AnyOptimizer({}, model_of({1}), comm,
                       {.groups = {{.beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.1}}}));
  });
}

TEST_CASE("Sgd keeps its velocity while momentum is 0") {
  run_ranks(1, [](auto& comm) {
    AnyOptimizer optimizer({.rule = RuleKind::Sgd}, model_of({1}), comm, {.groups = {{.lr = 1}}});
    optimizer.initialize(fill_with_one);
    // The velocities are none, 2, 2 and 0.5 * 2 + 8.
    for (float gradient = 1; const double momentum : {0.0, 0.5, 0.0, 0.5}) {
      optimizer.set_group(0, {.momentum = momentum});
      step_with_gradient(optimizer, std::exchange(gradient, 2 * gradient));
    }
    CHECK(optimizer.read(kA, Field::Master)[0] == 1 - 1 - 2 - 4 - 9);
  });
}

TEST_CASE("a setting outside fp32's range is refused as such, and NvmeOffload asks for its directory") {
  run_ranks(2, [](auto& comm) {
    CHECK_FAILS(ConfigError, "lr is 1e+300, but must be within fp32's range",
                AnyOptimizer({}, model_of({1}), comm, {.groups = {{.lr = 1e300}}}));
    CHECK_FAILS(ConfigError, "eps is 1e-50, but must be within fp32's range",
                AnyOptimizer({}, model_of({1}), comm, {.groups = {{.eps = 1e-50}}}));
    CHECK_FAILS(IoError, "NvmeOffload needs offload.directory",
                AnyOptimizer({.offload = Offload::Nvme}, model_of({1}), comm));
  });
}
