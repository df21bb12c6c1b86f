#include <random>

#include "support/checkpoint_rig.hpp"
#include "support/offloadings.hpp"

using namespace testing;

namespace {

const AdamOptions kOptions{
    .groups = {{.lr = 0.01, .weight_decay = 0.1}, {}, {.lr = 0.02, .beta1 = 0.8, .decay = Decay::L2}},
    .max_gradient_norm = 1.0,
    .loss_scaling = {.initial = 64, .growth_interval = 3}};

/// Sizes that no world size divides, and every odd kind of tensor, in a seeded order.
Model awkward_model(unsigned order = 0) {
  std::vector<TensorSpec> specs{{.name = "empty", .shape = {0}},
                                {.name = "embed", .shape = {13, 7}, .group = 2},
                                {.name = "one", .shape = {1}},
                                {.name = "frozen", .shape = {1009}, .frozen = true},
                                {.name = "scalar"},
                                {.name = "a \"name\" in üñïcode/..", .shape = {29}},
                                {.name = "norm", .shape = {67}, .keep_fp32 = true},
                                {.name = "large", .shape = {47, 53}, .group = 2},
                                {.name = "hollow", .shape = {4, 0}}};
  if (order > 0) std::shuffle(specs.begin(), specs.end(), std::mt19937(order));
  Model model;
  for (TensorSpec& spec : specs) {
    spec.unit = model.tensors().size() / 2;
    model.add(spec);
  }
  model.tie("head", model.find("embed"));
  return model;
}

/// The body gets an optimizer that has not been initialised.
void run_fresh(const Setup& setup, const Model& model, const AdamOptions& options,
               const std::function<void(Optimizer&, int rank)>& body) {
  run(setup, [&](Rank& rank) {
    body(*rank.construct(model, options, setup.stage, setup.format, setup.offload), rank.rank());
  });
}

Snapshot train_and_save(const Setup& setup, const Model& model, const AdamOptions& options, const Path& run_folder) {
  Snapshot saved;
  run_fresh(setup, model, options, [&](Optimizer& optimizer, int rank) {
    optimizer.initialize(distinct_value);
    for (int step = 0; step < 3; ++step) train_step(optimizer, step, rank);
    save_checkpoint(optimizer.real(), run_folder, {.metadata = {{"rank", rank}}});
    if (const Snapshot state = snapshot_of(optimizer); rank == 0) saved = state;
  });
  return saved;
}

}  // namespace

TEST_CASE("saving, loading and going on gives the bits of not stopping") {
  for_each_setup({.ranks = 3}, [](const Setup& setup) {
    const TemporaryFolder folder;
    run(setup, [&](Rank& rank) {
      const auto go_on = [&](Optimizer& optimizer) {
        std::vector<StepResult> results;
        for (int step = 5; step < 10; ++step) results.push_back(train_step(optimizer, step, rank.rank(), step == 6));
        return results;
      };
      const auto first = rank.construct(awkward_model(), kOptions, setup.stage, setup.format);
      first->initialize(distinct_value);
      for (int step = 0; step < 5; ++step) train_step(*first, step, rank.rank(), step == 3);
      first->set_group(2, {.lr = 0.1 / 3, .eps = 1e-3, .weight_decay = 0.01, .decay = Decay::L2});
      const Path path = save_checkpoint(first->real(), folder.path(), {.metadata = {{"position", 10 * rank.rank()}}});
      CHECK(path == folder / "checkpoint-000001-step-4");

      const auto second = rank.construct(awkward_model(), kOptions, setup.stage, setup.format);
      second->initialize([](TensorId, std::size_t) { return 9.0F; });
      second->weights(0);  // so that a stale copy is cached
      CHECK(load_checkpoint(second->real(), folder.path()).metadata.at(2)["position"] == 20);
      CHECK((snapshot_of(*second) == snapshot_of(*first)));
      CHECK(go_on(*second) == go_on(*first));
      CHECK((snapshot_of(*second) == snapshot_of(*first)));
    });
  });
}

TEST_CASE("state is the same by name after every hop between world sizes, stages, offload, buckets and orders") {
  const TemporaryFolder folder;
  const Snapshot expected =
      train_and_save({.format = Format::Bf16, .ranks = 4}, awkward_model(), kOptions, folder.path());
  unsigned hop = 0;
  for (const int ranks : {3, 7, 1, 12, 5, 11, 2, 9, 8, 10, 6, 4, 1, 2}) {
    const Stage stage = kStages[++hop % 3];
    const Offloading offloading =
        hop % 2 == 0 ? Offloading{Offload::None} : offloadings_at(stage)[hop / 2 % offloadings_at(stage).size()];
    AdamOptions options = kOptions;
    options.bucket_elements = 1U << hop;
    options.offload = offloading.options;
    const Setup setup{.stage = stage,
                      .format = Format::Bf16,
                      .ranks = ranks,
                      .hardware = hop % 4 == 0 ? Hardware::Host : Hardware::Device,
                      .offload = offloading.offload,
                      .seed = hop};
    INFO(to_string(setup));
    run_fresh(setup, awkward_model(hop), options, [&](Optimizer& optimizer, int /*rank*/) {
      load_checkpoint(optimizer.real(), folder.path());
      CHECK((snapshot_of(optimizer) == expected));
      save_checkpoint(optimizer.real(), folder.path(), {.keep_last = 1});
    });
  }
  CHECK(list_checkpoints(folder.path()) == std::vector<Path>{folder / "checkpoint-000015-step-3"});
}

TEST_CASE("a tensor of many blocks hops too") {
  const TemporaryFolder folder;
  const Model model = model_of({5, 2'700'001, 300'007});
  const Snapshot expected = train_and_save({.ranks = 3}, model, {}, folder.path());
  for (const int ranks : {1, 2}) {
    run_fresh({.stage = Stage::Three, .ranks = ranks}, model, {.bucket_elements = 1'000'000},
              [&](Optimizer& optimizer, int /*rank*/) {
                load_checkpoint(optimizer.real(), folder.path());
                CHECK((snapshot_of(optimizer) == expected));
                save_checkpoint(optimizer.real(), folder.path());
              });
  }
}

TEST_CASE("a rank that holds only padding still saves and resumes") {
  const TemporaryFolder folder;
  const Snapshot expected = train_and_save({.ranks = 8}, model_of({5}), {}, folder.path());
  run_fresh({.ranks = 8}, model_of({5}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    load_checkpoint(optimizer.real(), folder.path());
    CHECK((snapshot_of(optimizer) == expected));
  });
  CHECK(read_safetensors(consolidate(folder.path(), folder / "out")[0]).at("a") == expected.tensors.at("a")[0]);
}

TEST_CASE("consolidation can write every name, frozen and tied ones too, in one file or in shards") {
  const TemporaryFolder folder;
  const Snapshot expected = train_and_save({.stage = Stage::Three, .format = Format::Bf16, .ranks = 5}, awkward_model(),
                                           kOptions, folder.path());
  for (const std::size_t limit : {1'000'000U, 4000U}) {
    std::vector<Path> files =
        consolidate(folder.path(), folder / std::to_string(limit), {.max_shard_bytes = limit, .duplicate_tied = true});
    CHECK(files.size() == (limit == 4000 ? 6 : 1));
    if (limit == 4000) files.pop_back();  // the index
    std::map<std::string, Values> found;
    for (const Path& file : files) found.merge(read_safetensors(file));
    CHECK(found.size() == 10);
    for (const auto& [name, values] : found) CHECK(values == expected.tensors.at(name)[0]);
  }
}

TEST_CASE("a checkpoint's bytes do not depend on what fresh memory held") {
  const TemporaryFolder folder;
  for (const Hardware hardware : {Hardware::Host, Hardware::Device})
    train_and_save({.ranks = 4, .hardware = hardware}, awkward_model(), kOptions, folder.path());
  const std::vector<Path> both = list_checkpoints(folder.path());
  for (const auto& file : std::filesystem::directory_iterator(both.at(0)))
    CHECK((read_file(file) == read_file(both.at(1) / file.path().filename())));
}

TEST_CASE("weights that are loaded alone need no moments, and are not undone by stale masters") {
  const TemporaryFolder folder;
  run({}, model_of({300}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.write(kA, Field::Master, Values(300, 5));
    save_checkpoint(optimizer.real(), folder / "five");
  });
  std::filesystem::remove(find_checkpoint(folder / "five") / "moment1-00000.safetensors");
  CHECK(all_equal(read_safetensors(consolidate(folder / "five", folder / "out")[0]).at("a"), 5));
  for (const Offloading& offloading : offloadings_at(Stage::Three)) {
    const Setup setup{
        .stage = Stage::Three, .format = Format::Bf16, .hardware = Hardware::Device, .offload = offloading.offload};
    run(setup, model_of({300}), {.groups = {{.lr = 0}}, .offload = offloading.options},
        [&](Optimizer& optimizer, int rank) {
          train_step(optimizer, 0, rank);
          load_checkpoint(optimizer.real(), folder / "five", {.weights_only = true});
          CHECK(train_step(optimizer, 0, rank).steps == 2);
          CHECK(all_equal(optimizer.working_weights(kA), 5));
          CHECK(all_equal(optimizer.read(kA, Field::Master), 5));
        });
  }
}

TEST_CASE("a checkpoint loads in another precision, and with other tensors frozen or untied") {
  const TemporaryFolder folder;
  const Snapshot saved = train_and_save({.format = Format::Fp16}, awkward_model(), kOptions, folder.path());
  Model changed;
  for (const Model original = awkward_model(); TensorSpec spec : original.tensors()) {
    spec.frozen = spec.name == "large";
    changed.add(spec);
  }
  changed.add({.name = "head", .shape = {13, 7}, .group = 2});
  run({.ranks = 3}, changed, kOptions, [&](Optimizer& optimizer, int rank) {
    train_step(optimizer, 0, rank);
    load_checkpoint(optimizer.real(), folder.path());
    CHECK(optimizer.loss_scale() == 1);
    for (const auto& [name, fields] : saved.tensors) CHECK(optimizer.read(name, Field::Master) == fields[0]);
    CHECK(optimizer.read("head", Field::SecondMoment) == saved.tensors.at("embed")[3]);
    CHECK(all_equal(optimizer.read("frozen", Field::FirstMoment), 0));
    CHECK(optimizer.steps("frozen") == 0);
  });
}

TEST_CASE("a save in the background holds the state of its call, and is published without a wait") {
  AdamOptions options = kOptions;
  options.snapshot = true;
  for_each_setup({.ranks = 3},
                 [&](const Setup& setup) {
                   const TemporaryFolder folder;
                   run(setup, awkward_model(), options, [&](Optimizer& optimizer, int rank) {
                     train_step(optimizer, 0, rank);
                     const Snapshot expected = snapshot_of(optimizer);
                     PendingSave pending = start_saving(optimizer.real(), folder.path());
                     for (int step = 1; step < 3; ++step) train_step(optimizer, step, rank);
                     CHECK_FAILS(UsageError, "an earlier save is pending",
                                 save_checkpoint(optimizer.real(), folder.path()));
                     while (list_checkpoints(folder.path()).empty()) std::this_thread::yield();
                     load_checkpoint(optimizer.real(), pending.wait());
                     CHECK((snapshot_of(optimizer) == expected));
                     CHECK_FAILS(UsageError, "has been waited for", pending.wait());
                     CHECK(optimizer.memory_plan().host >= 12 * 2600 / 3);
                   });
                 },
                 {Format::Bf16});
}

TEST_CASE("a save or a load that cannot be exact is refused on every rank, and training goes on") {
  const TemporaryFolder folder;
  run_fresh(
      {.stage = Stage::One}, model_of({100}), {.schedule = Schedule::OncePerStep}, [&](Optimizer& optimizer, int rank) {
        const auto save = [&](const SaveOptions& options) {
          save_checkpoint(optimizer.real(), folder.path(), options);
        };
        CHECK_FAILS(UsageError, "call initialize first", save({}));
        CHECK_FAILS(CheckpointError, "no complete checkpoint", load_checkpoint(optimizer.real(), folder.path()));
        optimizer.initialize(distinct_value);
        CHECK_FAILS(UsageError, "needs the option `snapshot`",
                    static_cast<void>(start_saving(optimizer.real(), folder.path())));
        CHECK_FAILS(UsageError, "keep_last is 0", save({.keep_last = 0}));
        CHECK_FAILS(UsageError, "the limit is 1048576", save({.metadata = std::string(rank == 1 ? 1 << 20 : 1, 'x')}));
        CHECK_FAILS(UsageError, "invalid UTF-8", save({.metadata = "\xFF"}));
        save({});
        CHECK_FAILS(CheckpointError, "is a checkpoint itself",
                    save_checkpoint(optimizer.real(), find_checkpoint(folder.path())));
        if (rank == 1) optimizer.backward({{kA, 1}});
        CHECK_FAILS(UsageError, "on rank 1, saving comes between a backward pass and its step", save({}));
        CHECK_FAILS(UsageError, "loading comes between", load_checkpoint(optimizer.real(), folder.path()));
        CHECK(optimizer.step().steps == 1);
        save({});
        CHECK_FAILS(
            MismatchError, "ranks load different checkpoints",
            load_checkpoint(optimizer.real(), list_checkpoints(folder.path()).at(static_cast<std::size_t>(rank))));
      });
  run({}, model_of({100}), {.groups = {{.lr = 0.5}, {}}}, [&](Optimizer& optimizer, int /*rank*/) {
    CHECK_FAILS(CheckpointError, "has 1 groups and the optimizer 2", load_checkpoint(optimizer.real(), folder.path()));
    load_checkpoint(optimizer.real(), folder.path(), {.keep_groups = true});
    CHECK(optimizer.group(0).lr == 0.5);
  });
}

TEST_CASE("groups that are declared in another order are not mixed up") {
  const TemporaryFolder folder;
  for (const GroupId group : {0U, 1U}) {
    Model model;
    model.add({.name = "a", .shape = {4}, .group = group});
    run({}, model, {.groups = {{}, {}}}, [&](Optimizer& optimizer, int /*rank*/) {
      if (group == 0) save_checkpoint(optimizer.real(), folder.path());
      if (group == 1)
        CHECK_FAILS(CheckpointError, "in group 0 and the model in group 1",
                    load_checkpoint(optimizer.real(), folder.path()));
    });
  }
}

TEST_CASE("parts of a model that resume from different steps apply none") {
  const TemporaryFolder folder;
  run({.format = Format::Fp16, .parts = 2}, model_of({4}), {}, [&](Optimizer& optimizer, int rank) {
    const std::string own = folder / std::to_string(rank / 2);
    const Path older = save_checkpoint(optimizer.real(), own);
    train_step(optimizer, 0, rank);
    if (rank < 2) load_checkpoint(optimizer.real(), older);
    CHECK_FAILS(MismatchError, "load the same step in all", train_step(optimizer, 1, rank));
    load_checkpoint(optimizer.real(), older);
    CHECK(train_step(optimizer, 0, rank).steps == 1);
  });
}

TEST_CASE("a save that only one rank makes is an error on all") {
  const TemporaryFolder folder;
  run({}, model_of({100}), {}, [&](Optimizer& optimizer, int rank) {
    CHECK_FAILS(MismatchError, "ranks make different calls",
                if (rank == 0) save_checkpoint(optimizer.real(), folder.path());
                else optimizer.step());
  });
  CHECK(list_checkpoints(folder.path()).empty());
}

// Never write this fixture anew: it stands for the checkpoints that users have.
TEST_CASE("a checkpoint of format version 1 loads whole") {
  Model model;
  model.tie("head", model.add({.name = "embed", .shape = {11, 7}}));
  model.add({.name = "frozen", .shape = {40}, .frozen = true});
  model.add({.name = "bias", .unit = 1, .group = 1});
  run_fresh({.format = Format::Fp16, .ranks = 3}, model, {.groups = {{}, {}}, .loss_scaling = {.growth_interval = 2}},
            [&](Optimizer& optimizer, int /*rank*/) {
              CHECK(load_checkpoint(optimizer.real(), "tests/fixtures/version-1").metadata ==
                    std::vector<Json>{{{"seed", 7}}, {{"seed", 8}}});
              const std::vector embed{counting(77), counting(77), counting(77, 100), counting(77, 200)};
              const Snapshot expected{.tensors = {{"embed", embed},
                                                  {"head", embed},
                                                  {"frozen", {counting(40, 300), counting(40, 300)}},
                                                  {"bias", {{0.5}, {0.5}, {0.25}, {0.125}}}},
                                      .steps = {{"", 3}, {"embed", 3}, {"head", 3}, {"frozen", 0}, {"bias", 1}},
                                      .loss_scale = 16};
              CHECK((snapshot_of(optimizer) == expected));
              CHECK((optimizer.group(1).lr == 0.25 && optimizer.group(1).decay == Decay::L2));
              optimizer.backward({{kA, 1}});
              optimizer.step();
              CHECK(optimizer.loss_scale() == 32);  // it had one clean step already
            });
}

TEST_CASE("a frozen tensor of format version 1 loads into a buffer, and a buffer that it lacks keeps its value") {
  Model model;
  model.add({.name = "embed", .shape = {11, 7}});
  model.add({.name = "bias", .group = 1});
  run_fresh({}, model, {.groups = {{}, {}}}, [&](Optimizer& optimizer, int /*rank*/) {
    std::vector<std::int64_t> integers(41, -1);
    optimizer.real().set_model_buffers(
        {{"frozen", {40}, "I64", integers.data()}, {"absent", {}, "I64", &integers[40]}});
    CHECK(load_checkpoint(optimizer.real(), "tests/fixtures/version-1").differences.missing ==
          std::vector<std::string>{"absent"});
    CHECK((integers[0] == 300 && integers[39] == 339 && integers[40] == -1));
  });
}

TEST_CASE("a checkpoint of format version 2 loads whole") {
  const Path fixture = "tests/fixtures/version-2";
  const Manifest manifest = verify_checkpoint(fixture);
  CHECK((manifest.version == 2 && manifest.weight_dtype == "BF16" && manifest.rounding_seed == 4'000'000'007U));
  CHECK((!manifest.tensors.at(0).keep_fp32 && manifest.tensors.at(2).keep_fp32));
  Model model;
  model.tie("head", model.add({.name = "embed", .shape = {11, 7}}));
  model.add({.name = "frozen", .shape = {40}, .frozen = true});
  model.add({.name = "norm", .unit = 1, .group = 1, .keep_fp32 = true});
  run_fresh({.format = Format::Bf16, .ranks = 3}, model, {.groups = {{}, {}}}, [&](Optimizer& optimizer, int /*rank*/) {
    std::vector<std::uint8_t> mask(3), codes(2);
    std::int64_t count = 0;
    Values mean(2);
    optimizer.real().set_model_buffers({{"other_mask", {1, 3}, "BOOL", mask.data()},
                                        {"count", {}, "I64", &count},
                                        {"codes", {4}, "F4", codes.data()},
                                        {"mean", {2}, "F32", mean.data()}});
    CHECK(load_checkpoint(optimizer.real(), fixture).metadata ==
          std::vector<Json>{{{"seed", 7}}, std::string(300, 'x')});
    const std::vector embed{counting(77), counting(77), counting(77, 80), counting(77, 160)};
    const Snapshot expected{.tensors = {{"embed", embed},
                                        {"head", embed},
                                        {"frozen", {counting(40, 10), counting(40, 10)}},
                                        {"norm", {{1.001F}, {1.001F}, {0.25}, {0.125}}}},
                            .steps = {{"", 3}, {"embed", 3}, {"head", 3}, {"frozen", 0}, {"norm", 1}},
                            .loss_scale = 1};
    CHECK((snapshot_of(optimizer) == expected));
    CHECK((optimizer.group(1).lr == 0.25 && optimizer.group(1).decay == Decay::L2));
    CHECK((mask == std::vector<std::uint8_t>{1, 0, 1} && codes == std::vector<std::uint8_t>{0x21, 0xF3}));
    CHECK((count == (1LL << 53) + 1 && mean == Values{0.1F, -2}));
  });
}
