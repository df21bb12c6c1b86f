#include <latch>
#include <stdexcept>

#include "support/checks.hpp"

using namespace testing;
using namespace std::chrono_literals;

namespace {

struct Description {
  std::vector<TensorSpec> tensors{{.name = "first", .shape = {3}}, {.name = "w", .shape = {6, 4}}, {.name = "last"}};
  AdamOptions options{};
  Stage stage = Stage::Two;
  Format format = Format::Fp32;
};

/// Rank 2 of 3 changes the description. The communicator stays usable.
void check_refused(const char* message, const std::function<void(Description&)>& change) {
  run({.ranks = 3}, [&](Rank& rank) {
    const auto construct = [&](const Description& description) {
      Model model;
      for (const TensorSpec& spec : description.tensors) model.add(spec);
      rank.construct(model, description.options, description.stage, description.format);
    };
    Description description;
    if (rank.rank() == 2) change(description);
    CHECK_FAILS(MismatchError, message, construct(description));
    construct({});
  });
}

void erase_label(int /*rank*/, Transfer& transfer) { transfer.label = {}; }

}  // namespace

TEST_CASE("a difference between the ranks' models or options fails construction on all, and is named") {
  check_refused(R"(shardopt: ranks describe different models: "w" is [6, 4] on rank 0 and [4, 6] on rank 2)",
                [](Description& d) {
                  d.tensors[1].shape = {4, 6};
                });
  check_refused(R"(tensor 1 is "w" on rank 0 and "last" on rank 2)",
                [](Description& d) { std::swap(d.tensors[1], d.tensors[2]); });
  check_refused("the number of tensors is 3 on rank 0 and 2 on rank 2", [](Description& d) { d.tensors.pop_back(); });
  check_refused("on rank 0 and frozen", [](Description& d) { d.tensors[2].frozen = true; });
  check_refused("bucket_elements is unset on rank 0 and 64 on rank 2",
                [](Description& d) { d.options.bucket_elements = 64; });
  check_refused("the stage is 2 on rank 0 and 3 on rank 2", [](Description& d) { d.stage = Stage::Three; });
  check_refused("the weight format is fp32 on rank 0 and bf16", [](Description& d) { d.format = Format::Bf16; });
  check_refused("lr of group 0 is 0.001 on rank 0 and -1 on rank 2",
                [](Description& d) { d.options.groups[0].lr = -1; });
}

TEST_CASE("a collective that only some ranks make is an error on all, and commits no step") {
  const Model model = model_of({64, 64});
  const auto check = [&](const char* message, const std::function<void(Optimizer&)>& stray) {
    const auto body = [&](Optimizer& optimizer, int rank) {
      CHECK_FAILS(MismatchError, message, {
        optimizer.backward({{kA, 1}});
        if (rank == 0) stray(optimizer);
        optimizer.step();
      });
      CHECK_FAILS(MismatchError, message, optimizer.step());
    };
    run_everywhere(2, model, {.bucket_elements = 64}, body, {Format::Fp32});
  };
  check("an access to the state of tensor 1", [](Optimizer& optimizer) { optimizer.read(kB, Field::Master); });
  check("the reduction of unit 1", [](Optimizer& optimizer) { optimizer.backward({}); });
  check("the gradient norm", [](Optimizer& optimizer) { optimizer.gradient_norm(); });
  check("after different calls", [](Optimizer& optimizer) { optimizer.discard_step(); });
}

TEST_CASE("weights that only one rank loads are an error, not a mixed model") {
  run_everywhere(2, model_of({128}), {}, [](Optimizer& optimizer, int rank) {
    CHECK_FAILS(MismatchError, "ranks make different calls", {
      if (rank == 0) optimizer.initialize([](TensorId, std::size_t) { return 5.0F; });
      optimizer.backward({{kA, 1}});
      optimizer.step();
    });
  });
}

TEST_CASE("gathering different units of equal size is caught at the gather") {
  for (const std::size_t bucket : {64U, 4096U}) {
    run({.stage = Stage::Three}, model_of({64, 64}), {.bucket_elements = bucket}, [](Optimizer& optimizer, int rank) {
      CHECK_FAILS(MismatchError, rank == 0 ? "rank 0 is in the gather of unit 0" : "rank 1 is in the gather of unit 1",
                  optimizer.weights(static_cast<UnitId>(rank)));
    });
  }
}

TEST_CASE("on a transport that compares nothing, the verdict still keeps diverged ranks from committing") {
  Model model = model_of({64, 64, 64});
  model.keep_resident(2);
  for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
    std::latch both_know(2);
    const Setup setup{.stage = Stage::Three, .hardware = hardware, .spy = erase_label};
    run(setup, model, {.bucket_elements = 64, .buffers = {.prefetch_units = 0}}, [&](Optimizer& optimizer, int rank) {
      const auto resident = optimizer.weights(2);
      optimizer.weights(static_cast<UnitId>(rank));
      optimizer.backward({{kC, 1}});
      CHECK_FAILS(MismatchError, "reached the verdict by different collectives", optimizer.step());
      both_know.arrive_and_wait();
      CHECK(all_equal(resident->read(kC)(), 1));
      CHECK_THROWS_AS(optimizer.step(), CommunicationError);
    });
  }
}

TEST_CASE("ranks whose rates or divisors differ skip the step, and can go on") {
  run_everywhere(2, model_of({64}), {}, [](Optimizer& optimizer, int rank) {
    optimizer.backward({{kA, 1}});
    CHECK_FAILS(MismatchError, "different group settings or divisors", optimizer.step({.divisor = 1 + rank}));
    if (rank == 0) optimizer.set_group(0, {.lr = 0.5});
    optimizer.backward({{kA, 1}});
    CHECK_FAILS(MismatchError, "different group settings or divisors", optimizer.step());
    optimizer.set_group(0, {.lr = 0.5});
    optimizer.backward({{kA, 1}});
    optimizer.step();
    CHECK(all_near(optimizer.read(kA, Field::Master), 0.5));
  });
}

TEST_CASE("a rank that throws gives the survivors its reason, and the caller its exception") {
  for_each_setup({.ranks = 3}, [](const Setup& setup) {
    const auto body = [](Optimizer& optimizer, int rank) {
      optimizer.read(kA, Field::Master);
      if (rank == 1) throw std::domain_error("out of data");
      const std::string message = message_of<CommunicationError>([&] {
        optimizer.backward({{kA, 1}});
        optimizer.step();
      });
      CHECK(message.starts_with("shardopt: the reduction of unit 0 (bucket 0) failed on rank"));
      CHECK(message.ends_with("rank 1 failed: out of data"));
    };
    CHECK_FAILS(std::domain_error, "out of data", run(setup, model_of({64}), {}, body));
  });
}

TEST_CASE("a rank that returns early is noticed at once, and an absent one at the deadline") {
  run({}, model_of({64}), {}, [](Optimizer& optimizer, int rank) {
    if (rank == 0) CHECK_FAILS(CommunicationError, "rank 1 has left", optimizer.step());
  });
  std::latch gave_up(1);
  run({.deadline = 2s}, model_of({64}), {}, [&](Optimizer& optimizer, int rank) {
    if (rank == 1) gave_up.wait();
    CHECK_FAILS(CommunicationError, "rank 1 did not arrive within 2000 ms", optimizer.step());
    if (rank == 0) gave_up.count_down();
  });
}

TEST_CASE("a failure before the verdict changes nothing, and after it the optimizer refuses to step") {
  for (const Purpose failing : {Purpose::Reduction, Purpose::Verdict, Purpose::Refresh}) {
    for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
      int verdicts = 0;
      bool is_armed = false;
      const auto spy = [&](int rank, const Transfer& transfer) {
        if (rank != 1) return;
        is_armed = is_armed || (verdicts == 1 && transfer.label.purpose == Purpose::Reduction);
        verdicts += transfer.label.purpose == Purpose::Verdict ? 1 : 0;
        if (is_armed && transfer.label.purpose == failing) throw std::runtime_error("the cable is out");
      };
      const Setup setup{.hardware = hardware, .spy = spy};
      run(setup, model_of({256}), {.bucket_elements = 64}, [&](Optimizer& optimizer, int /*rank*/) {
        const auto lease = optimizer.weights(0);
        optimizer.backward({{kA, 1}});
        optimizer.step();
        const Values before = lease->read(kA)();
        CHECK_FAILS(CommunicationError, "the cable is out", {
          optimizer.backward({{kA, 1}});
          optimizer.step();
          optimizer.read(kA, Field::Master);
        });
        CHECK((lease->read(kA)() == before) == (failing != Purpose::Refresh));
        CHECK_FAILS(CommunicationError, "the cable is out", optimizer.step());
      });
    }
  }
}

TEST_CASE("optimizers live side by side on one communicator, and cannot be mixed up") {
  for_each_setup({}, [](const Setup& setup) {
    run(setup, [&](Rank& rank) {
      std::vector<std::unique_ptr<Optimizer>> both;
      for (const double lr : {0.25, 0.25}) {
        const AdamOptions options{.groups = {{.lr = lr}}, .loss_scaling = {.initial = 1}};
        both.push_back(rank.construct(model_of({100}), options, setup.stage, setup.format));
        both.back()->initialize([](TensorId, std::size_t) { return 1.0F; });
      }
      both[0]->backward({{kA, 1}});
      both[1]->backward({{kA, -1}});
      for (const auto& optimizer : both) optimizer->start_step();
      CHECK(all_near(both[0]->working_weights(kA), 0.75));
      CHECK(all_near(both[1]->working_weights(kA), 1.25));
      CHECK_FAILS(MismatchError, "in different optimizers", both[static_cast<std::size_t>(rank.rank())]->step());
    });
  });
}
