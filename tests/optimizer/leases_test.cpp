#include "support/checks.hpp"

using namespace testing;

namespace {

constexpr std::size_t kUnits = 8;

/// Equal units, one bucket each. Unit u starts with the value u + 1, and each step takes 0.125 off.
void run_at_stage_3(const BufferOptions& buffers, const std::function<void(Optimizer&, int rank)>& body,
                    const Model& model = model_of(std::vector<std::size_t>(kUnits, 64))) {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    const Setup setup{.stage = Stage::Three, .hardware = seed == 0 ? Hardware::Host : Hardware::Device, .seed = seed};
    INFO(to_string(setup));
    const AdamOptions options{.groups = {{.lr = 0.125}}, .bucket_elements = 64, .buffers = buffers};
    run(setup, model, options, [&](Optimizer& optimizer, int rank) {
      optimizer.initialize([](TensorId tensor, std::size_t) { return static_cast<float>(tensor.index + 1); });
      body(optimizer, rank);
    });
  }
}

void step_all(Optimizer& optimizer) {
  const auto pass = optimizer.begin_backward();
  for (UnitId unit = kUnits; unit-- > 0;) {
    pass->push({unit}, Values(64, 1));
    pass->done(unit);
  }
  pass->finish();
  optimizer.start_step();
}

/// Reads that are checked only at the end, so that the adversarial device can put them off.
class Reads {
 public:
  void add(Lease& lease, UnitId unit, int steps = 0) {
    reads_.emplace_back(lease.read({unit}), static_cast<double>(unit + 1) - 0.125 * steps);
  }
  void add(Optimizer& optimizer, const std::vector<UnitId>& order, int steps = 0) {
    for (const UnitId unit : order) add(*optimizer.weights(unit), unit, steps);
  }
  void check() const {
    CHECK(!reads_.empty());
    for (const auto& [read, expected] : reads_) CHECK(all_near(read(), expected, 1e-5));
  }

 private:
  std::vector<std::pair<Later<Values>, double>> reads_;
};

std::uint64_t gathers_during(Optimizer& optimizer, const std::function<void()>& work) {
  const std::uint64_t before = optimizer.statistics().gathers;
  work();
  return optimizer.statistics().gathers - before;
}

}  // namespace

TEST_CASE("units may be used in any order, and every read sees the latest step") {
  for (const std::size_t ahead : {0U, 1U, 3U}) {
    run_at_stage_3({.leased_units = 1, .prefetch_units = ahead, .max_extra_bytes = 0}, [](Optimizer& optimizer, int) {
      Reads reads;
      int steps = 0;
      for (const std::vector<UnitId>& order :
           {std::vector<UnitId>{0, 1, 2}, {0, 2, 1}, {0, 2}, {7, 3, 5, 3, 6, 0, 0}}) {
        reads.add(optimizer, order, steps);
        step_all(optimizer);
        reads.add(optimizer, {0, 1, 2, 3, 4, 5, 6, 7}, ++steps);  // an evaluation pass
      }
      step_all(optimizer);
      CHECK(optimizer.statistics().gathered_bytes == 0);
      reads.check();
    });
  }
}

TEST_CASE("leases nest, and a view lives until the last of them ends") {
  run_at_stage_3({.max_extra_bytes = 0}, [](Optimizer& optimizer, int /*rank*/) {
    Reads reads;
    auto outer = optimizer.weights(0);
    reads.add(optimizer, {1, 2, 3, 4, 5});
    const auto inner = optimizer.weights(0);
    CHECK(inner->address(kA) == outer->address(kA));
    outer.reset();
    reads.add(optimizer, {6, 7, 1, 2});
    reads.add(*inner, 0);
    reads.check();
  });
}

TEST_CASE("ranks may end their leases at different times") {
  run_at_stage_3({}, [](Optimizer& optimizer, int rank) {
    Reads reads;
    auto held = optimizer.weights(0);
    if (rank == 0) held.reset();
    reads.add(optimizer, {1, 2, 3, 0, 4, 5, 0});
    reads.check();
  });
}

TEST_CASE("automatic prefetch learns the order, a tied head included, and then wastes no gather") {
  run_at_stage_3({}, [](Optimizer& optimizer, int /*rank*/) {
    const std::vector<UnitId> order{0, 2, 4, 6, 1, 0, 0, 1, 6, 4, 2, 0};
    Reads reads;
    for (int step = 0; step < 2; ++step) {
      reads.add(optimizer, order, step);
      step_all(optimizer);
    }
    // The first lease gathers its own unit and the next. From then on each is gathered one lease early.
    CHECK(gathers_during(optimizer, [&] { reads.add(optimizer, {0}, 2); }) == 2);
    CHECK(gathers_during(optimizer, [&] { reads.add(optimizer, {2, 4, 6, 1}, 2); }) == 4);
    CHECK(gathers_during(optimizer, [&] { reads.add(optimizer, {0, 0, 1, 6, 4, 2}, 2); }) == 4);
    reads.check();
  });
}

TEST_CASE("an explicit prefetch saves its lease the gather, and one that is never used takes no room") {
  for (const std::size_t ahead : {1U, 2U}) {
    const BufferOptions buffers{
        .leased_units = 1, .prefetch_units = ahead, .automatic_prefetch = false, .max_extra_bytes = 0};
    run_at_stage_3(buffers, [&](Optimizer& optimizer, int /*rank*/) {
      Reads reads;
      optimizer.prefetch(5);
      optimizer.prefetch(0);
      for (UnitId unit = 0; unit + 1 < kUnits; ++unit) {
        if (ahead == 2) optimizer.prefetch(unit + 1);
        std::unique_ptr<Lease> lease;
        CHECK(gathers_during(optimizer, [&] { lease = optimizer.weights(unit); }) == 0);
        if (ahead == 1) optimizer.prefetch(unit + 1);
        reads.add(*lease, unit);
      }
      reads.check();
    });
  }
}

TEST_CASE("a resident unit is leased without communication, by one rank alone and across steps") {
  Model model = model_of(std::vector<std::size_t>(kUnits, 64));
  model.keep_resident(2);
  const auto body = [](Optimizer& optimizer, int rank) {
    Reads reads;
    const auto held = optimizer.weights(2);
    if (rank == 1) CHECK(gathers_during(optimizer, [&] { reads.add(optimizer, {2, 2}); }) == 0);
    step_all(optimizer);
    reads.add(*held, 2, 1);
    reads.add(optimizer, {1, 2, 3}, 1);
    reads.check();
  };
  run_at_stage_3({}, body, model);
}

TEST_CASE("a step refuses to leave a lease stale, and loses nothing") {
  run_at_stage_3({}, [](Optimizer& optimizer, int /*rank*/) {
    optimizer.backward({{kB, 1}});
    auto lease = optimizer.weights(1);
    CHECK_FAILS(UsageError, "step changes the weights, but unit 1 is still leased", optimizer.step());
    CHECK_FAILS(UsageError, "unit 1 is still leased", optimizer.write(kB, Field::Master, {1}));
    lease.reset();
    optimizer.step();
    CHECK(all_near(optimizer.working_weights(kB), 1.875));
  });
}

TEST_CASE("leases beyond the declared number take extra buffers, which a cap can forbid") {
  const auto lease_all = [](Optimizer& optimizer, std::vector<std::unique_ptr<Lease>>& leases) {
    while (leases.size() < kUnits) leases.push_back(optimizer.weights(leases.size()));
  };
  run_at_stage_3({}, [&](Optimizer& optimizer, int /*rank*/) {
    for (int round = 0; round < 2; ++round) {
      Reads reads;
      std::vector<std::unique_ptr<Lease>> leases;
      lease_all(optimizer, leases);
      for (UnitId unit = 0; unit < kUnits; ++unit) reads.add(*leases[unit], unit);
      reads.check();
      CHECK(optimizer.statistics().extra_buffers == kUnits - 3);
      CHECK(optimizer.statistics().extra_bytes == (kUnits - 3) * 64 * sizeof(float));
    }
  });
  run_at_stage_3({.max_extra_bytes = 0}, [&](Optimizer& optimizer, int rank) {
    std::vector<std::unique_ptr<Lease>> leases;
    if (rank == 0) {
      CHECK_FAILS(MemoryError, "buffers.leased_units", lease_all(optimizer, leases));
      CHECK(leases.size() == 2);
      leases.clear();
    } else {
      for (const UnitId unit : {0U, 1U}) optimizer.weights(unit);
    }
    Reads reads;
    reads.add(optimizer, {2, 3, 4});
    reads.check();
  });
}

TEST_CASE("with one micro-batch, a step sends the model twice at stages 1 and 2, and at most three times at stage 3") {
  for (const Stage stage : kStages) {
    const Model model = model_of(std::vector<std::size_t>(kUnits, 128));
    run({.stage = stage, .format = Format::Bf16, .ranks = 4}, model, {.bucket_elements = 128},
        [&](Optimizer& optimizer, int) {
          std::uint64_t before = 0;
          for (int step = 0; step < 3; ++step) {
            before = optimizer.statistics().bytes_sent;
            for (UnitId unit = 0; unit < kUnits; ++unit) optimizer.weights(unit);
            for (UnitId unit = kUnits; unit-- > 0;) optimizer.weights(unit);
            optimizer.backward({});
            optimizer.step();
          }
          const std::uint64_t unit_bytes = 128 * 2 * 3 / 4;
          // The last two units are still gathered when the backward pass starts.
          CHECK(optimizer.statistics().bytes_sent - before ==
                (stage == Stage::Three ? 3 * kUnits - 2 : 2 * kUnits) * unit_bytes);
        });
  }
}
