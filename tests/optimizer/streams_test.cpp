// Users with several streams of their own.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include <shardopt/shardopt.hpp>

#include "support/adversarial_device.hpp"
#include "support/checks.hpp"

using namespace testing;

namespace {

using Real = PartitionedOptimizer<Stage::Two, Fp32>;

/// `side` is a stream beside the default one, on which the optimizer's other calls are made.
void run_with_side_stream(const std::function<void(Real&, AdversarialDevice&, Stream side)>& body) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    const auto run_rank = [&](auto& comm) {
      Real optimizer(model_of({4}), comm, {.groups = {{.lr = 0.5}}});
      optimizer.initialize([](TensorId, std::size_t, std::span<float> values) { std::ranges::fill(values, 1.0F); });
      body(optimizer, comm.device(), comm.device().create_stream());
    };
    run_ranks<AdversarialDevice>(2, run_rank, {.device = {.seed = seed}});
  }
}

void enqueue_fill(AdversarialDevice& device, Stream stream, std::span<float> values, float value) {
  device.enqueue(stream, [=] { std::ranges::fill(values, value); });
}

}  // namespace

TEST_CASE("a reduction waits for the stream that its gradients were written on") {
  run_with_side_stream([](Real& optimizer, AdversarialDevice& device, Stream side) {
    auto pass = optimizer.begin_backward();
    enqueue_fill(device, side, pass.gradients(0, Contents::Zeros, side)[kA], 3);
    pass.finish();
    CHECK(optimizer.step().gradient_norm() == 6);
  });
}

TEST_CASE("a step comes between the earlier and later reads of a lease on another stream") {
  run_with_side_stream([](Real& optimizer, AdversarialDevice& device, Stream side) {
    Values before(4), after(4);
    const auto lease = optimizer.weights(0, side);
    auto pass = optimizer.begin_backward();
    enqueue_fill(device, {}, pass.gradients(0)[kA], 3);
    pass.finish();
    device.copy(before.data(), lease[kA].data(), 16, side);
    const StepReport report = optimizer.step();
    device.copy(after.data(), lease[kA].data(), 16, side);
    if (report.applied()) static_cast<void>(optimizer.read(kA, Field::Master));
    const Event event = AdversarialDevice::create_event();
    device.record(event, side);
    device.synchronize(event);
    AdversarialDevice::destroy(event);
    CHECK(all_equal(before, 1));
    CHECK(all_near(after, 0.5));
  });
}

TEST_CASE("an optimizer that is destroyed in mid-pass waits for the kernels that write its gradients") {
  run_with_side_stream([](Real& optimizer, AdversarialDevice& device, Stream side) {
    bool has_run = false;
    {
      Real doomed = std::move(optimizer);
      auto pass = doomed.begin_backward({}, side);
      enqueue_fill(device, side, pass.gradients(0)[kA], 3);
      device.enqueue(side, [&] { has_run = true; });
    }
    CHECK(has_run);
  });
}

TEST_CASE("after a step with overlap, the first unit can be leased while the last is still to be gathered") {
  for (const Stage stage : {Stage::One, Stage::Two}) {
    std::atomic<bool> holds_back = false;
    std::atomic<int> leased = 0, gathered_after_leases = 0;
    const auto spy = [&](int /*rank*/, Transfer& transfer) {
      if (!holds_back || transfer.label.purpose != Purpose::Refresh || transfer.label.bucket != 1) return;
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
      while (leased < 2 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      gathered_after_leases += leased == 2 ? 1 : 0;
    };
    run({.stage = stage, .spy = spy}, model_of({128, 128}), {.groups = {{.lr = 0.5}}, .bucket_elements = 128},
        [&](Optimizer& optimizer, int /*rank*/) {
          optimizer.backward({{kA, 1}, {kB, 1}});
          static_cast<void>(optimizer.gradient_norm());  // both ranks are past their initial gathers
          holds_back = true;
          CHECK(optimizer.step({.overlap = true}).outcome == Outcome::Applied);
          CHECK(all_near(optimizer.working_weights(kA), 0.5));
          ++leased;
          CHECK(all_near(optimizer.working_weights(kB), 0.5));
        });
    CHECK(gathered_after_leases == 2);
  }
}
