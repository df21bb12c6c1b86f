#include <atomic>
#include <memory_resource>

#include <shardopt/shardopt.hpp>

#include "support/adversarial_device.hpp"
#include "support/checks.hpp"
#include "support/offloadings.hpp"
#include "support/rig_on_device.hpp"
#include "support/scenario.hpp"

using namespace testing;

namespace {

class CountingResource final : public std::pmr::memory_resource {
 public:
  std::atomic<std::size_t> bytes = 0;
  std::size_t limit = SIZE_MAX;

 private:
  void* do_allocate(std::size_t size, std::size_t alignment) override {
    if (bytes + size > limit) throw std::bad_alloc();
    bytes += size;
    return std::pmr::new_delete_resource()->allocate(size, alignment);
  }
  void do_deallocate(void* memory, std::size_t size, std::size_t alignment) override {
    bytes -= size;
    std::pmr::new_delete_resource()->deallocate(memory, size, alignment);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

template <Stage S, class P>
double bytes_per_element(int ranks, Schedule schedule = Schedule::EveryPass) {
  const Model model = model_of(std::vector<std::size_t>(20, std::size_t{120} << 16));
  const MemoryPlan plan = PartitionedOptimizer<S, P>::plan(model, ranks, {.schedule = schedule});
  const std::size_t buffers = (S == Stage::One ? 0 : plan.gradient_buffers) + plan.lease_buffers + plan.receive_buffer;
  return static_cast<double>(plan.total() - buffers) / static_cast<double>(model.total_elements());
}

}  // namespace

TEST_CASE("the device allocates just what the plan says, and training in order adds nothing") {
  std::uint64_t seed = 0;
  for (const int ranks : kWorldSizes) {
    for (const Stage stage : kStages) {
      Scenario scenario(++seed);
      scenario.options.buffers = {.open_units = 1, .leased_units = 1, .max_extra_bytes = 0};
      if (stage == Stage::One && ranks % 2 == 1) scenario.options.schedule = Schedule::OncePerStep;
      run_ranks<AdversarialDevice>(ranks, [&](auto& comm) {
        RankOf rank(comm, {});
        {
          const auto optimizer = rank.construct(scenario.model, scenario.options, stage, kFormats[seed % 3]);
          CHECK(comm.device().allocated(Memory::Device) == optimizer->memory_plan().device());
          CHECK(comm.device().allocated(Memory::Pinned) == optimizer->memory_plan().pinned);
        }
        CHECK(comm.device().allocated(Memory::Device) == 0);
        play(scenario, rank, stage, kFormats[seed % 3], {.pushes = seed % 2 == 0});
      });
    }
  }
  CHECK(seed == 15);
}

TEST_CASE("the user's allocator sees the plan that was made beforehand") {
  using Real = PartitionedOptimizer<Stage::Three, Bf16>;
  const Scenario scenario(7);
  const MemoryPlan plan = Real::plan(scenario.model, 3, scenario.options);
  ThreadGroup group(3);
  run_ranks(3, [&](auto& threads) {
    CountingResource allocator;
    ThreadCommunicator<> comm(group, threads.rank(), {.allocator = &allocator});
    std::optional<Real> optimizer(std::in_place, scenario.model, comm, scenario.options);
    CHECK(allocator.bytes == plan.total());
    optimizer.reset();
    CHECK(allocator.bytes == 0);
  });
}

TEST_CASE("a rank that runs out of memory says for what, and the others do not wait for it") {
  ThreadGroup group(2);
  run_ranks(2, [&](auto& threads) {
    CountingResource allocator;
    if (threads.rank() == 1) allocator.limit = 1 << 20;
    ThreadCommunicator<> comm(group, threads.rank(), {.allocator = &allocator});
    const auto start = [&] {
      PartitionedOptimizer<Stage::One, Fp32> optimizer(model_of({1 << 18}), comm);
      optimizer.initialize([](TensorId, std::size_t, std::span<float>) {});
    };
    if (threads.rank() == 1) CHECK_FAILS(MemoryError, "rank 1 cannot allocate 1048576 bytes for the weights", start());
    if (threads.rank() == 0) CHECK_FAILS(CommunicationError, "rank 1 cannot allocate", start());
    CHECK(allocator.bytes == 0);
  });
}

TEST_CASE("bytes per element are as promised") {
  for (const int ranks : kWorldSizes) {
    const auto near = [](double bytes) { return doctest::Approx(bytes).epsilon(1e-4); };
    CHECK(bytes_per_element<Stage::One, Bf16>(ranks) == near(4 + 16.0 / ranks));
    CHECK(bytes_per_element<Stage::One, Bf16>(ranks, Schedule::OncePerStep) == near(8 + 16.0 / ranks));
    CHECK(bytes_per_element<Stage::Two, Bf16>(ranks) == near(2 + 16.0 / ranks));
    CHECK(bytes_per_element<Stage::Three, Bf16>(ranks) == near(18.0 / ranks));
    // Fp32 weights are their own masters.
    CHECK(bytes_per_element<Stage::Two, Fp32>(ranks) == near(4 + 12.0 / ranks));
    CHECK(bytes_per_element<Stage::Three, Fp32>(ranks) == near(16.0 / ranks));
  }
}

TEST_CASE("frozen tensors own nothing but their weights") {
  Model model;
  model.add({.name = "frozen", .shape = {9600}, .frozen = true});
  const MemoryPlan plan = PartitionedOptimizer<Stage::Three, Bf16>::plan(model, 3);
  CHECK(plan.weights == 6400);
  CHECK(plan.masters + plan.moments + plan.gradient_shard + plan.gradient_buffers == 0);
}

TEST_CASE("one large unit does not set the size of every buffer") {
  const Model model = model_of({100, 8, 8, 8, 8, 8, 8, 8, 8}, 64);
  const MemoryPlan plan = PartitionedOptimizer<Stage::Three, Fp32>::plan(model, 2, {.bucket_elements = 64});
  CHECK(plan.gradient_buffers == std::size_t{100 + 3 * 8} * 64 * 4);
  CHECK(plan.lease_buffers == plan.gradient_buffers);
}

TEST_CASE("gradients out of order take extra buffers, which a cap can forbid") {
  const Model model = model_of({64, 64, 64, 64, 64, 64});
  const auto push_from = [](Pass& pass, UnitId& unit) {
    for (; unit < 6; ++unit) pass.push({unit}, Values(64, 1));
  };
  run({}, model, {.bucket_elements = 64}, [&](Optimizer& optimizer, int /*rank*/) {
    for (int step = 0; step < 2; ++step) {
      const auto pass = optimizer.begin_backward();
      UnitId unit = 0;
      push_from(*pass, unit);
      pass->finish();
      CHECK(optimizer.step().norm == std::sqrt(6.0 * 64));
      CHECK(optimizer.statistics().extra_buffers == 3);
    }
  });
  run({}, model, {.bucket_elements = 64, .buffers = {.max_extra_bytes = 0}}, [&](Optimizer& optimizer, int /*rank*/) {
    const auto pass = optimizer.begin_backward();
    UnitId refused = 0;
    CHECK_FAILS(MemoryError, "the gradients of unit 2 arrive while unit 5 is not done", push_from(*pass, refused));
    for (UnitId unit = 6; unit-- > refused;) pass->push({unit}, Values(64, 1));
    pass->finish();
    CHECK(optimizer.step().norm == std::sqrt(6.0 * 64));
  });
}

TEST_CASE("the host does not wait for the device during a step") {
  for (const Stage stage : kStages) {
    run_ranks<AdversarialDevice>(2, [&](auto& comm) {
      RankOf rank(comm, comm.device().create_stream());
      const auto optimizer = rank.construct(model_of({100, 100}), {.bucket_elements = 64}, stage, Format::Bf16);
      optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
      const std::size_t before = comm.device().host_waits();
      for (int step = 0; step < 3; ++step) {
        optimizer->weights(0);
        optimizer->backward({{kA, 1}});
        optimizer->set_group(0, {.lr = 0.1});
        optimizer->start_step();
      }
      CHECK(comm.device().host_waits() == before);
      CHECK(optimizer->steps() == 3);
    });
  }
}

TEST_CASE("offload takes the planned bytes on the device and in pinned memory, and pins nothing when told not to") {
  const Model model = model_of({(1 << 20) + 1, 5000});
  for (const Offloading& offloading : offloadings_at(Stage::Three)) {
    for (const bool pins : {true, false}) {
      AnyOptions options{.offload = offloading.options};
      options.offload.pin_memory = pins;
      const Strategy strategy{Stage::Three, Bf16::kFormats, offloading.offload};
      const MemoryPlan plan = AnyOptimizer::plan(strategy, model, 2, options);
      run_ranks<AdversarialDevice>(2, [&](auto& comm) {
        const AnyOptimizer optimizer(strategy, model, comm, options);
        CHECK(comm.device().allocated(Memory::Device) == plan.device());
        CHECK(comm.device().allocated(Memory::Pinned) == plan.pinned);
      });
      CHECK((plan.pinned == 0) == !pins);
      CHECK(plan.masters + plan.moments + plan.gradient_shard == 0);
      CHECK((plan.weights == 0) == options.offload.weights);
      CHECK((plan.disk >= 6 * model.total_elements()) == (offloading.offload == Offload::Nvme));
    }
  }
}

TEST_CASE("on the host, CpuOffload costs nothing, and NvmeOffload takes the planned memory") {
  const Model model = model_of({1 << 20, 5000});
  const MemoryPlan plain = PartitionedOptimizer<Stage::Two, Bf16>::plan(model, 1);
  const auto allocated_by = [&]<class Policy>(Policy) {
    using Real = PartitionedOptimizer<Stage::Two, Bf16, Policy>;
    CountingResource allocator;
    ThreadGroup group(1);
    ThreadCommunicator<> comm(group, 0, {.allocator = &allocator});
    const Real optimizer(model, comm, {.offload = {.directory = "."}});
    CHECK(allocator.bytes == Real::plan(model, 1, {}, Processor::Cpu).total());
    return allocator.bytes.load();
  };
  CHECK(allocated_by(CpuOffload{}) == plain.total());
  CHECK(allocated_by(NvmeOffload{}) < plain.total() - 8 * model.total_elements());
}

TEST_CASE("state that streams through the device's kernel never makes the host wait") {
  run_ranks<AdversarialDevice>(2, [&](auto& comm) {
    RankOf rank(comm, {});
    const AdamOptions options{.bucket_elements = 64, .offload = {.update_on = Processor::Gpu, .weights = true}};
    const auto optimizer = rank.construct(model_of({500}), options, Stage::Three, Format::Bf16, Offload::Cpu);
    optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
    const std::size_t before = comm.device().host_waits();
    for (int step = 0; step < 3; ++step) {
      optimizer->weights(0);
      optimizer->backward({{kA, 1}});
      optimizer->start_step();
    }
    CHECK(comm.device().host_waits() == before);
  });
}

TEST_CASE("a step sends what the plan says: two model sizes, or at most three at stage 3") {
  const Model model = model_of(std::vector<std::size_t>(8, 3200));
  for (const Stage stage : kStages) {
    run({.stage = stage, .format = Format::Bf16, .ranks = 4}, model, {.bucket_elements = 3200},
        [&](Optimizer& optimizer, int /*rank*/) {
          const std::size_t before = optimizer.statistics().bytes_sent;
          for (UnitId turn = 0; turn < 16; ++turn) optimizer.weights(turn < 8 ? turn : 15 - turn);
          optimizer.backward({{kA, 1}});
          optimizer.step();
          const std::size_t model_bytes = 2 * model.total_elements() * 3 / 4;
          const std::size_t still_gathered =
              stage == Stage::Three ? 2 * model_bytes / 8 : 0;  // where the pass turns round
          CHECK(optimizer.memory_plan().traffic.to_ranks == (stage == Stage::Three ? 3 : 2) * model_bytes);
          CHECK(optimizer.statistics().bytes_sent - before ==
                optimizer.memory_plan().traffic.to_ranks - still_gathered);
        });
  }
}
