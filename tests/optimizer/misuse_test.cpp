// These use the optimizer directly, as the rig would keep some mistakes from reaching it.
#include <limits>

#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"

using namespace testing;

namespace {

using Real = PartitionedOptimizer<Stage::Three, Bf16>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

void fill_with_ones(TensorId /*tensor*/, std::size_t /*first*/, std::span<float> values) {
  std::fill(values.begin(), values.end(), 1.0F);
}

/// Only rank 0 makes the mistakes, in the middle of a pass. The step must then come out as if it had not.
void check_usable_after(const std::function<void(Real&, BackwardPass<BFloat16>&)>& mistakes) {
  Model model = model_of({4, 4});
  model.add({.name = "frozen", .shape = {2}, .frozen = true});
  model.add({.name = "norm", .shape = {2}, .keep_fp32 = true});
  model.keep_resident(0);
  run_ranks(2, [&](auto& comm) {
    Real optimizer(model, comm, {.groups = {{.lr = 0.5}}});
    optimizer.initialize(fill_with_ones);
    auto pass = optimizer.begin_backward();
    pass.done(1);
    pass.push("a", std::vector(4, BFloat16(3)));
    if (comm.rank() == 0) mistakes(optimizer, pass);
    pass.finish();
    CHECK(optimizer.step().gradient_norm() == 6);
    CHECK(all_near(optimizer.read("a", Field::Master), 0.5));
  });
}

}  // namespace

TEST_CASE("bad options are refused at construction, by name") {
  run_ranks(2, [](auto& comm) {
    const auto construct = [&](const Options<>& options) { const Real optimizer(model_of({4}), comm, options); };
    CHECK_FAILS(ConfigError, "in group 0, lr is -1, but must be at least 0", construct({.groups = {{.lr = -1}}}));
    CHECK_FAILS(ConfigError, "beta2 is 1, but must be at least 0 and below 1", construct({.groups = {{.beta2 = 1}}}));
    CHECK_FAILS(ConfigError, "eps is 0, but must be above 0", construct({.groups = {{.eps = 0}}}));
    CHECK_FAILS(ConfigError, "weight_decay is nan", construct({.groups = {{.weight_decay = kNan}}}));
    CHECK_FAILS(ConfigError, "\"a\" is in group 0, but the options list 0 groups", construct({.groups = {}}));
    CHECK_FAILS(ConfigError, "max_gradient_norm is 0", construct({.max_gradient_norm = 0}));
    CHECK_FAILS(ConfigError, "growth_interval is 0", construct({.loss_scaling = {.growth_interval = 0}}));
    for (const float scale : {kInfinity, kNan, -1.0F}) {
      CHECK_FAILS(ConfigError, "loss_scaling.initial is", construct({.loss_scaling = {.initial = scale}}));
    }
    CHECK_FAILS(ConfigError, "needs Stage::One", construct({.schedule = Schedule::OncePerStep}));
    CHECK_FAILS(ConfigError, "bucket_elements is 0", construct({.bucket_elements = 0}));
    CHECK_FAILS(ConfigError, "buffers.leased_units is 0", construct({.buffers = {.leased_units = 0}}));
    construct({});
  });
  CHECK_FAILS(ConfigError, "the number of ranks is 0", run_ranks(0, [](auto&) {}));
  CHECK_FAILS(ConfigError, "the number of ranks is -1", static_cast<void>(Real::plan(model_of({4}), -1)));
  CHECK_FAILS(ConfigError, "threads is 0", run_ranks(1, [](auto&) {}, {.device = {.threads = 0}}));
}

TEST_CASE("unknown tensors, units and groups are named") {
  check_usable_after([](Real& optimizer, BackwardPass<BFloat16>& pass) {
    const auto lease = optimizer.weights(0);
    CHECK_FAILS(UsageError, "no tensor named \"z\"", static_cast<void>(optimizer.read("z", Field::Master)));
    CHECK_FAILS(UsageError, "there is no tensor 9: the model has 4", pass.push(TensorId{9}, std::vector<float>()));
    CHECK_FAILS(UsageError, "there is no unit 2: the model has 2", optimizer.weights(2).release());
    CHECK_FAILS(UsageError, "there is no unit 2", optimizer.prefetch(2));
    CHECK_FAILS(UsageError, "there is no unit 2", pass.done(2));
    CHECK_FAILS(UsageError, "there is no group 1", optimizer.set_group(1, {}));
    CHECK_FAILS(UsageError, "\"b\" belongs to unit 1, not to unit 0", static_cast<void>(lease["b"]));
    CHECK_FAILS(UsageError, "\"b\" belongs to unit 1, not to unit 0", static_cast<void>(pass.gradients(0)["b"]));
  });
}

TEST_CASE("wrong sizes, formats and values are refused") {
  check_usable_after([](Real& optimizer, BackwardPass<BFloat16>& pass) {
    const auto lease = optimizer.weights(0);
    CHECK_FAILS(UsageError, "\"norm\" of shape [2] has 2 elements, but was given 3", pass.push("norm", Values(3)));
    CHECK_FAILS(UsageError, "gradient is fp32, but used as bf16", static_cast<void>(pass.gradients(0)["norm"]));
    CHECK_FAILS(UsageError, "weights are bf16, but used as fp32", static_cast<void>(lease.as<float>("a")));
    CHECK_FAILS(UsageError, "\"frozen\" is frozen", static_cast<void>(pass.gradients(0)["frozen"]));
    CHECK_FAILS(UsageError, "\"frozen\" is frozen", static_cast<void>(optimizer.read("frozen", Field::FirstMoment)));
    CHECK_FAILS(UsageError, "has 4 elements, but was given 3", optimizer.write("a", Field::Master, Values(3)));
    CHECK_FAILS(UsageError, "3 elements from 2 on do not fit", optimizer.write("a", Field::Master, 2, Values(3)));
    CHECK_FAILS(UsageError, "element 3 of \"a\" cannot be set to nan",
                optimizer.write("a", Field::Master, 2, Values{7, kNan}));
    CHECK_FAILS(UsageError, "cannot be set to -1", optimizer.write("a", Field::SecondMoment, 0, Values{-1}));
    CHECK_FAILS(ConfigError, "in group 0, beta1 is 1", optimizer.set_group(0, {.lr = 9, .beta1 = 1}));
  });
}

TEST_CASE("calls out of order within a pass are refused") {
  check_usable_after([](Real& optimizer, BackwardPass<BFloat16>& pass) {
    CHECK_FAILS(UsageError, "unit 1 is already done", pass.done(1));
    CHECK_FAILS(UsageError, "unit 1 is already done", pass.gradients(1));
    CHECK_FAILS(UsageError, "unit 1 is already done", pass.push("b", std::vector(4, BFloat16(9))));
    CHECK_FAILS(UsageError, "both pushed and written in place", static_cast<void>(pass.gradients(0)["a"]));
    CHECK_FAILS(UsageError, "begin_backward is called during a backward pass", optimizer.begin_backward().finish());
    CHECK_FAILS(UsageError, "step is called during a backward pass", optimizer.step());
    CHECK_FAILS(UsageError, "gradient_norm is called during", static_cast<void>(optimizer.gradient_norm()));
    auto lease = optimizer.weights(0);
    lease.release();
    CHECK_FAILS(UsageError, "the lease on unit 0 has ended", static_cast<void>(lease["a"]));
  });
}

TEST_CASE("calls out of order between passes are refused") {
  run_ranks(2, [](auto& comm) {
    Real optimizer(model_of({4}), comm);
    CHECK_FAILS(UsageError, "weights needs weights; call initialize first", optimizer.weights(0).release());
    CHECK_FAILS(UsageError, "call initialize first", optimizer.step());
    if (comm.rank() == 0) {
      CHECK_FAILS(UsageError, "cannot be set to inf",
                  optimizer.initialize([](TensorId, std::size_t, std::span<float> values) { values[0] = kInfinity; }));
    }
    optimizer.initialize(fill_with_ones);
    CHECK_FAILS(UsageError, "no backward pass", static_cast<void>(optimizer.read("a", Field::Gradient)));
    CHECK_FAILS(UsageError, "a pass's weight is -1", optimizer.begin_backward({.weight = -1}).finish());

    auto pass = optimizer.begin_backward({.last = true});
    const auto gradients = pass.gradients(0);
    gradients["a"][0] = BFloat16(2);
    pass.finish();
    CHECK_FAILS(UsageError, "finish is called on a backward pass that has ended", pass.finish());
    CHECK_FAILS(UsageError, "that has ended", static_cast<void>(gradients["a"]));
    CHECK_FAILS(UsageError, "after the last pass of this step", optimizer.begin_backward().finish());
    CHECK_FAILS(UsageError, "the divisor is nan", optimizer.step({.divisor = kNan}));
    CHECK(optimizer.step().gradient_norm() == 2);
  });
}

TEST_CASE("weights and gradients may have different formats") {
  run_ranks(2, [](auto& comm) {
    PartitionedOptimizer<Stage::Two, Precision<BFloat16, float>> optimizer(model_of({100}), comm,
                                                                           {.groups = {{.lr = 0.5}}});
    optimizer.initialize(fill_with_ones);
    auto pass = optimizer.begin_backward();
    pass.push("a", Values(100, 1.0001F));
    pass.finish();
    CHECK(all_equal(optimizer.read("a", Field::Gradient), 1.0001F));
    optimizer.step();
    const auto lease = optimizer.weights(0);
    CHECK(all_equal({lease["a"].begin(), lease["a"].end()}, 0.5));
  });
}
