#include <csignal>

#include <sys/wait.h>

#include "support/checkpoint_rig.hpp"

using namespace testing;

namespace {

/// Saves one tensor of 100 ones under the two names.
void save_tied_model(const Path& run_directory, const std::string& name = "embedding",
                     const std::string& alias = "lm_head.weight") {
  Model model;
  model.tie(alias, model.add({.name = name, .shape = {100}}));
  run({}, model, {}, [&](Optimizer& optimizer, int /*rank*/) { save_checkpoint(optimizer.real(), run_directory); });
}

}  // namespace

TEST_CASE("a tied tensor is exported once, under the embedding's name, and loads into an untied model") {
  for (const bool is_head_first : {false, true}) {
    const TemporaryFolder directory;
    is_head_first ? save_tied_model(directory.path(), "lm_head.weight", "embedding")
                  : save_tied_model(directory.path());
    CHECK(read_safetensors(consolidate(directory.path(), directory / "model").at(0)) ==
          std::map<std::string, Values>{{"embedding", Values(100, 1)}});
    Model untied;
    for (const char* name : {"embedding", "lm_head.weight"}) untied.add({.name = name, .shape = {100}});
    run({}, [&](Rank& rank) {
      const auto optimizer = rank.construct(untied, {}, Stage::Two, Format::Fp32);
      load_pretrained(optimizer->real(), directory / "model");
      CHECK(optimizer->read("lm_head.weight", Field::Master) == Values(100, 1));
    });
  }
}

TEST_CASE("consolidation copies the run's config.json or a given one, and overwrites none") {
  const TemporaryFolder directory;
  save_tied_model(directory / "run");
  write_file(directory / "run/config.json", "of the run");
  write_file(directory / "config.json", "given");
  CHECK(read_file(consolidate(directory / "run", directory / "a").at(1)) == "of the run");
  CHECK(read_file(consolidate(directory / "run", directory / "b", {.config = directory.path()}).at(1)) == "given");
  CHECK_FAILS(IoError, "missing.json",
              consolidate(directory / "run", directory / "c", {.config = directory / "missing.json"}));
  CHECK_FAILS(CheckpointError, "config.json exists already",
              consolidate(directory / "run", directory.path(), {.config = directory / "run/config.json"}));
  CHECK(consolidate(directory / "run", directory.path()).size() == 1);
  CHECK(read_file(directory / "config.json") == "given");
}

TEST_CASE("a consolidation removes the files of a killed one, but not those of a running one") {
  const TemporaryFolder directory;
  save_tied_model(directory / "run");
  const pid_t child = fork();
  if (child == 0) {
    consolidate(directory / "run", directory / "model", {.progress = [](std::size_t, std::size_t) { raise(SIGKILL); }});
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  REQUIRE(std::filesystem::exists(directory / ("model/model.safetensors." + std::to_string(child) + ".partial")));
  std::string error;
  const auto start_second_writer = [&](std::size_t, std::size_t) {
    error = message_of<CheckpointError>([&] { consolidate(directory / "run", directory / "model"); });
  };
  CHECK(read_safetensors(consolidate(directory / "run", directory / "model", {.progress = start_second_writer}).at(0))
            .size() == 1);
  CHECK(error.starts_with("shardopt: another job writes to"));
  CHECK(entries_in(directory / "model") == 1);
}
