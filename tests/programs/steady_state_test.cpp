// A program of its own, because it replaces operator new to count every allocation of the process.
#include <atomic>
#include <barrier>
#include <cstdlib>

#include <doctest/doctest.h>

#include <shardopt/shardopt.hpp>

namespace {

using namespace shardopt;

std::atomic<std::size_t> allocations = 0;

void* counted(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  ++allocations;
  return memory;
}

template <class Optimizer>
StepReport train_one_step(Optimizer& optimizer, std::span<const Float16> pushed, Stream stream) {
  for (int micro = 0; micro < 2; ++micro) {
    for (UnitId unit = 0; unit < 6; ++unit) optimizer.weights(unit).release();
    auto pass = optimizer.begin_backward();
    for (UnitId unit = 6; unit-- > 0;) {
      const auto lease = optimizer.weights(unit);
      if (unit % 2 == 0) pass.push(TensorId{unit}, pushed, stream);
      if (unit % 2 == 1)
        pass.gradients(unit)[TensorId{unit}][0] = Float16(pass.loss_scale() * lease[TensorId{unit}][0]);
      pass.done(unit);
    }
    pass.finish();
  }
  optimizer.set_group(0, {.lr = 1e-4 * optimizer.gradient_norm()});
  return optimizer.step();
}

template <Stage S, class O = NoOffload>
void check_steady(Schedule schedule = Schedule::EveryPass) {
  Model model;
  for (UnitId unit = 0; unit < 6; ++unit) model.add({.name = std::to_string(unit), .shape = {300'000}, .unit = unit});
  const std::vector pushed(300'000, Float16(1));
  std::vector<std::size_t> counts;
  counts.reserve(2);
  std::barrier measure(2, [&]() noexcept { counts.push_back(allocations); });
  const auto body = [&](auto& comm) {
    PartitionedOptimizer<S, Fp16, O> optimizer(
        model, comm, {.schedule = schedule, .bucket_elements = 1 << 18, .offload = {.directory = "."}});
    optimizer.initialize([](TensorId, std::size_t, std::span<float>) {});
    const Stream stream = HostDevice::create_stream();
    StepReport report = train_one_step(optimizer, pushed, stream);
    measure.arrive_and_wait();
    for (int step = 0; step < 10; ++step) report = train_one_step(optimizer, pushed, stream);
    measure.arrive_and_wait();
    CHECK(report.steps() == 11);
    HostDevice::destroy(stream);
  };
  // The default allocator maps large buffers, which would go uncounted.
  run_ranks(2, body, {.device = {.threads = 2, .allocator = std::pmr::new_delete_resource()}});
  CHECK(counts[0] > 0);
  CHECK(counts[1] == counts[0]);
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) { return counted(std::malloc(bytes + 1)); }
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  const auto multiple = static_cast<std::size_t>(alignment);
  return counted(std::aligned_alloc(multiple, detail::round_up(bytes, multiple)));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }

TEST_CASE("a steady step allocates nothing") {
  check_steady<Stage::One>();
  check_steady<Stage::One>(Schedule::OncePerStep);
  check_steady<Stage::Two>();
  check_steady<Stage::Three>();
  check_steady<Stage::Two, NvmeOffload>();
}
