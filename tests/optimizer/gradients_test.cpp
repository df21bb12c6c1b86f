#include <atomic>
#include <latch>
#include <thread>

#include "support/checks.hpp"

using namespace testing;

TEST_CASE("a gradient that only some ranks have counts as zero on the others") {
  for (const std::size_t multiple : kMultiples) {
    run_everywhere(2, model_of({8, 8}, multiple), {.bucket_elements = 64}, [](Optimizer& optimizer, int rank) {
      rank == 0 ? optimizer.backward({{kA, 2}}) : optimizer.backward({{kB, 4}});
      CHECK(all_equal(optimizer.read(kA, Field::Gradient), 1));
      CHECK(all_equal(optimizer.read(kB, Field::Gradient), 2));
      optimizer.step();

      rank == 0 ? optimizer.backward({{kA, 2}, {kB, 4}}) : optimizer.backward({});
      optimizer.step();
      CHECK(all_near(optimizer.read(kA, Field::FirstMoment), 0.19));
      CHECK(all_near(optimizer.read(kB, Field::FirstMoment), 0.38));
    });
  }
}

TEST_CASE("no gradient leaves a tensor and its step count alone, and a zero gradient does not") {
  for (const std::size_t multiple : kMultiples) {
    for (const bool gives_zeros : {false, true}) {
      const AdamOptions options{.groups = {{.lr = 0.1, .weight_decay = 0.1}}};
      run_everywhere(2, model_of({5, 5}, multiple), options, [&](Optimizer& optimizer, int /*rank*/) {
        optimizer.backward({{kA, 1}, {kB, 1}});
        optimizer.step();
        const Values master = optimizer.read(kB, Field::Master);
        const Values moment = optimizer.read(kB, Field::FirstMoment);

        const auto pass = optimizer.begin_backward();
        pass->write(kA, Values(5 * multiple, 1));
        if (gives_zeros) pass->claim(kB);
        pass->finish();
        optimizer.step();
        CHECK((optimizer.read(kB, Field::Master) != master) == gives_zeros);
        CHECK((optimizer.read(kB, Field::FirstMoment) != moment) == gives_zeros);

        optimizer.backward({{kA, 1}, {kB, 1}});
        optimizer.step();
        CHECK(optimizer.steps(kB) == (gives_zeros ? 3 : 2));
        // With the right count, a constant gradient moves a weight by just the rate.
        if (!gives_zeros) CHECK(all_near(optimizer.read(kB, Field::Master), (0.99 - 0.1) * 0.99 - 0.1));
      });
    }
  }
}

TEST_CASE("a tied tensor takes its declared contributions under either name, and is updated once") {
  for (const std::size_t multiple : kMultiples) {
    Model model;
    const TensorId embed = model.add({.name = "embed", .shape = {11 * multiple, 4}, .contributions = 2});
    const TensorId layer = model.add({.name = "layer", .shape = {200}, .unit = 1});
    model.tie("head", embed);
    run_everywhere(2, model, {.bucket_elements = 64}, [&](Optimizer& optimizer, int /*rank*/) {
      const auto pass = optimizer.begin_backward();
      pass->push(model.find("head"), Values(44 * multiple, 1));
      pass->push(layer, Values(200, 5));
      pass->done(1);
      pass->push(embed, Values(44 * multiple, 2));
      CHECK_FAILS(UsageError, "\"embed\" has had its 2 declared contributions",
                  pass->push(embed, Values(44 * multiple, 9)));
      pass->finish();
      optimizer.step();
      CHECK(all_near(optimizer.read("head", Field::FirstMoment), 0.3));
      CHECK(optimizer.read("head", Field::Master) == optimizer.read("embed", Field::Master));
      CHECK(optimizer.steps("head") == 1);
    });
  }
}

TEST_CASE("ranks reduce in one order, whatever order their gradients arrive in") {
  const Model model = model_of({64, 64, 40});
  std::array<std::vector<std::uint64_t>, 2> reduced;
  const auto spy = [&](int rank, const Transfer& transfer) {
    if (transfer.label.purpose == Purpose::Reduction)
      reduced[static_cast<std::size_t>(rank)].push_back(transfer.label.bucket);
  };
  for_each_setup({.spy = spy}, [&](const Setup& setup) {
    reduced = {};
    run(setup, model, {.bucket_elements = 64}, [&](Optimizer& optimizer, int rank) {
      const auto pass = optimizer.begin_backward();
      for (const TensorId tensor : rank == 0 ? std::array{kC, kB, kA} : std::array{kA, kC, kB}) {
        pass->push(tensor,
                   Values(model.elements(tensor), static_cast<float>(10 * tensor.index) + static_cast<float>(rank)));
      }
      pass->finish();
      for (const TensorId tensor : {kA, kB, kC}) {
        CHECK(all_equal(optimizer.read(tensor, Field::Gradient), 10 * static_cast<double>(tensor.index) + 0.5));
      }
    });
    CHECK(reduced[0] == std::vector<std::uint64_t>{2, 1, 0});
    CHECK(reduced[1] == reduced[0]);
  });
}

TEST_CASE("gradients may be pushed from many threads at once") {
  constexpr std::size_t kTensors = 24;
  Model model;
  for (std::size_t index = 0; index < kTensors; ++index) {
    model.add({.name = std::to_string(index), .shape = {50 + index}, .unit = index / 3, .contributions = 4});
  }
  run_everywhere(2, model, {.bucket_elements = 128}, [&](Optimizer& optimizer, int /*rank*/) {
    const auto pass = optimizer.begin_backward();
    std::vector<std::thread> threads;
    for (const std::size_t stride : {1U, 5U, 7U, 23U}) {
      threads.emplace_back([&, stride] {
        for (std::size_t turn = 0; turn < kTensors; ++turn) {
          const TensorId tensor{turn * stride % kTensors};
          pass->push(tensor, Values(model.elements(tensor), static_cast<float>(tensor.index + stride)));
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    pass->finish();
    for (std::size_t index = 0; index < kTensors; ++index) {
      CHECK(all_equal(optimizer.read(TensorId{index}, Field::Gradient), static_cast<double>(4 * index + 36)));
    }
  });
}

TEST_CASE("a reduction runs while the backward pass goes on") {
  for (const Stage stage : kStages) {
    std::atomic<int> started = 0;
    std::latch rank_0_went_on(1);
    const auto spy = [&](int, const Transfer& transfer) {
      started += transfer.label.purpose == Purpose::Reduction ? 1 : 0;
    };
    run({.stage = stage, .spy = spy}, model_of({64, 128}), {.bucket_elements = 64},
        [&](Optimizer& optimizer, int rank) {
          const auto pass = optimizer.begin_backward();
          pass->write(kB, Values(128, 1));
          if (rank == 1) rank_0_went_on.wait();
          pass->done(1);  // on rank 0 this must return though rank 1 is not there yet
          if (rank == 0) rank_0_went_on.count_down();
          // The second bucket starts only once the first is reduced, and no call here drives either.
          for (int nap = 0; nap < 60'000 && started < 4; ++nap)
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
          CHECK(started >= 4);
          pass->finish();
        });
  }
}

TEST_CASE("an optimizer may be destroyed with work pending, and its reports outlive it") {
  for_each_setup({}, [](const Setup& setup) {
    std::array<Later<StepResult>, 2> reports;
    run(setup, model_of({64, 64, 64, 64, 64, 64, 64, 64}), {.bucket_elements = 64},
        [&](Optimizer& optimizer, int rank) {
          optimizer.backward({{kA, 1}});
          reports[static_cast<std::size_t>(rank)] = optimizer.start_step();
          const auto pass = optimizer.begin_backward();
          pass->push(TensorId{7}, Values(64, 1));
          pass->done(7);
          pass->push(kA, Values(64, 1));
          optimizer.prefetch(3);
        });
    for (const auto& report : reports) CHECK(report().norm == 8);
  });
}
