#include <limits>

#include "support/checks.hpp"
#include "support/reference.hpp"

using namespace testing;

TEST_CASE("group ids never change, and each element follows its own group") {
  for (const std::size_t multiple : kMultiples) {
    Model model;
    model.add({.name = "a", .shape = {5 * multiple}, .group = 1});
    model.add({.name = "b", .shape = {7 * multiple}, .group = 3});
    const AdamOptions initial{
        .groups = {{.lr = 9},
                   {.lr = 0.1, .beta1 = 0.5, .eps = 0.1, .weight_decay = 0.2},
                   {.lr = 9},
                   {.lr = 0.01, .beta2 = 0.5, .eps = 0.5, .weight_decay = 0.3, .decay = Decay::L2}}};
    run_everywhere(3, model, initial, [&](Optimizer& optimizer, int /*rank*/) {
      AdamOptions options = initial;
      Reference reference(model, [](TensorId, std::size_t) { return 1.0F; });
      for (const float gradient : {1.0F, 3.0F}) {
        optimizer.backward({{kA, gradient}, {kB, gradient}});
        optimizer.step();
        reference.step({Doubles(5 * multiple, gradient), Doubles(7 * multiple, gradient)}, options);
        options.groups[3].lr = 0.2;
        optimizer.set_group(3, options.groups[3]);
      }
      CHECK(optimizer.group(3).lr == 0.2);
      for (const TensorId tensor : {kA, kB}) {
        CHECK(relative_error(optimizer.read(tensor, Field::Master), reference.tensors[tensor.index].weights) < 1e-6);
      }
    });
  }
}

TEST_CASE("the first applied step is step 1, in any number of chunks") {
  for (const std::size_t bucket : {64U, 1024U}) {
    run_everywhere(2, model_of({1000}), {.groups = {{.lr = 0.1}}, .bucket_elements = bucket},
                   [](Optimizer& optimizer, int) {
                     optimizer.backward({{kA, std::numeric_limits<float>::infinity()}});
                     optimizer.step();
                     optimizer.backward({{kA, 0.5F}});
                     optimizer.step();
                     const Values masters = optimizer.read(kA, Field::Master);
                     CHECK(all_near(masters, 0.9));
                     CHECK(all_equal(masters, masters.front()));
                   });
  }
}

TEST_CASE("a schedule on the applied steps starts at 0 and stands still on a skip") {
  run_everywhere(2, model_of({40}), {.groups = {{.lr = 1e-3}}}, [](Optimizer& optimizer, int /*rank*/) {
    CHECK(optimizer.group(0).lr == 1e-3);
    optimizer.write(kA, Field::Master, Values(40, 0));
    for (const auto& [gradient, moved] : {std::pair{1.0F, 0.0}, {HUGE_VALF, 0.0}, {1.0F, 1e-4}, {1.0F, 3e-4}}) {
      optimizer.set_group(0, {.lr = static_cast<double>(optimizer.steps()) * 1e-4});
      for (int micro = 0; micro < 4; ++micro) optimizer.backward({{kA, gradient}});
      optimizer.step();
      CHECK(all_near(optimizer.read(kA, Field::Master), -moved));
    }
  });
}

TEST_CASE("weights that are set are not undone by stale masters or gathered copies") {
  for (const std::size_t multiple : kMultiples) {
    const Model model = model_of({10, 10}, multiple);
    run_everywhere(2, model, {.groups = {{.lr = 0}}, .bucket_elements = 128}, [&](Optimizer& optimizer, int /*rank*/) {
      optimizer.initialize([](TensorId, std::size_t) { return 0.9F; });
      const Values untouched = optimizer.working_weights(kB);
      optimizer.weights(0);
      optimizer.write("a", Field::Master, Values(10 * multiple, 5));
      CHECK(all_equal(optimizer.working_weights(kA), 5));
      optimizer.backward({{kA, 1}, {kB, 1}});
      optimizer.step();
      CHECK(all_equal(optimizer.working_weights(kA), 5));
      CHECK(all_equal(optimizer.read("a", Field::Master), 5));
      CHECK(optimizer.working_weights(kB) == untouched);
    });
  }
}

TEST_CASE("any range of any field can be written and read back") {
  Model model = model_of({3, 500});
  const TensorId frozen = model.add({.name = "frozen", .shape = {200}, .frozen = true});
  run_everywhere(3, model, {.bucket_elements = 192}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.backward({{kB, 1}}, {.weight = 2.0 / 3});
    for (const Field field : {Field::Master, Field::Gradient, Field::FirstMoment, Field::SecondMoment}) {
      Values expected = optimizer.read(kB, field);
      const Values range = counting(220, 5);
      std::copy(range.begin(), range.end(), expected.begin() + 101);
      optimizer.write(kB, field, range, 101);
      CHECK(optimizer.read(kB, field) == expected);
      if (field == Field::Master) CHECK(optimizer.working_weights(kB) == expected);
    }
    optimizer.write(frozen, Field::Master, counting(200));
    CHECK(optimizer.working_weights(frozen) == counting(200));
  });
}

TEST_CASE("ranks that give different values all end up with each range's owner's") {
  run_everywhere(3, model_of({10, 96}), {.bucket_elements = 96}, [](Optimizer& optimizer, int rank) {
    std::size_t asked = 0;
    optimizer.initialize([&](TensorId, std::size_t) {
      ++asked;
      return static_cast<float>(rank + 1);
    });
    CHECK(asked == (rank == 0 ? 42 : 32));
    Values owners(96);
    for (std::size_t index = 0; index < 96; ++index) owners[index] = std::floor(static_cast<float>(index) / 32) + 1;
    CHECK(all_equal(optimizer.working_weights(kA), 1));
    CHECK(optimizer.working_weights(kB) == owners);

    optimizer.write(kB, Field::Master, Values(96, 0));
    optimizer.write(kB, Field::Master, Values(96, static_cast<float>(rank + 1)));
    CHECK(optimizer.working_weights(kB) == owners);
  });
}
