// Saves that fail, are slow or run concurrently: each failure is reported, and no usable checkpoint is lost.
#include <csignal>
#include <latch>

#include <sys/wait.h>

#include "support/checkpoint_rig.hpp"
#include "support/faulty_files.hpp"
#include "support/stderr_capture.hpp"

using namespace testing;
using namespace std::chrono_literals;

namespace {

const Model kSavedModel = model_of({200});

std::vector<std::uint64_t> list_saved_steps(const Path& directory) {
  std::vector<std::uint64_t> steps;
  for (const Path& checkpoint : list_checkpoints(directory)) steps.push_back(Manifest::read(checkpoint).ledger.steps);
  return steps;
}

void run_one_rank(const std::function<void(Optimizer&)>& body) {
  run({.ranks = 1}, kSavedModel, {.snapshot = true}, [&](Optimizer& optimizer, int /*rank*/) { body(optimizer); });
}

bool is_write_of_rank_1(const FileCall& call) {
  return call.name == "pwrite" && call.path.find("weights-00001") != std::string::npos;
}

}  // namespace

TEST_CASE("a second job cannot save to a run's directory until the first has ended or been killed") {
  const TemporaryFolder directory;
  const pid_t first_job = fork();
  if (first_job == 0) {
    run_one_rank([&](Optimizer& optimizer) {
      save_checkpoint(optimizer.real(), directory.path());
      raise(SIGSTOP);
    });
    _exit(0);
  }
  int status = 0;
  waitpid(first_job, &status, WUNTRACED);
  REQUIRE(WIFSTOPPED(status));
  run({}, kSavedModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    CHECK_FAILS(CheckpointError, "another job writes to", prepare_saving(optimizer.real(), directory.path()));
    CHECK_FAILS(CheckpointError, "another job writes to", save_checkpoint(optimizer.real(), directory.path()));
  });
  kill(first_job, SIGKILL);
  waitpid(first_job, &status, 0);
  run_one_rank([&](Optimizer& optimizer) { save_checkpoint(optimizer.real(), directory.path()); });
  CHECK(list_checkpoints(directory.path()).size() == 2);
  CHECK(entries_in(directory.path()) == 2);
}

TEST_CASE("an optimizer cannot delete the unfinished save of another in the same process") {
  const TemporaryFolder directory;
  run_one_rank([&](Optimizer& first) {
    run_one_rank([&](Optimizer& second) {
      PendingSave pending = start_saving(first.real(), directory.path());
      CHECK_FAILS(CheckpointError, "is in progress", save_checkpoint(second.real(), directory.path()));
      verify_checkpoint(pending.wait());
      CHECK(save_checkpoint(second.real(), directory.path()) == directory / "checkpoint-000002-step-0");
    });
  });
}

TEST_CASE("keep_last does not count a checkpoint with a truncated or missing file") {
  for (const bool is_missing : {false, true}) {
    const TemporaryFolder directory;
    run_one_rank([&](Optimizer& optimizer) {
      const auto step_and_save = [&] {
        train_step(optimizer, 0, 0);
        return save_checkpoint(optimizer.real(), directory.path(), {.keep_last = 2});
      };
      step_and_save();
      const Path file = step_and_save() / Manifest::file_name(2, 0);
      std::filesystem::resize_file(file, 100);
      if (is_missing) std::filesystem::remove(file);
      step_and_save();
      CHECK(list_saved_steps(directory.path()) == std::vector<std::uint64_t>{1, 2, 3});
      step_and_save();
      CHECK(list_saved_steps(directory.path()) == std::vector<std::uint64_t>{3, 4});
    });
  }
}

TEST_CASE("a checkpoint that keep_last cannot remove is reported, and the save succeeds") {
  for (const std::string operation : {"rename", "unlink"}) {
    const TemporaryFolder directory;
    run_one_rank([&](Optimizer& optimizer) {
      const std::string oldest = save_checkpoint(optimizer.real(), directory.path());
      const FaultyFiles faults(
          [&](const FileCall& call) { return call.name == operation && call.path.starts_with(oldest) ? EACCES : 0; });
      const std::string log = capture_stderr(
          [&] { verify_checkpoint(save_checkpoint(optimizer.real(), directory.path(), {.keep_last = 1})); });
      CHECK_CONTAINS(log, oldest.c_str());
      CHECK_CONTAINS(log, "Permission denied");
    });
  }
}

TEST_CASE("the parts of a model keep a common step when one part's save fails, also after a resume") {
  const TemporaryFolder directory;
  const std::array<std::string, 2> paths{directory / "first", directory / "second"};
  const FaultyFiles faults([&](const FileCall& call) {
    return call.path.starts_with(paths[1]) && call.path.find("-step-2") != std::string::npos && call.name == "pwrite"
               ? EIO
               : 0;
  });
  for (const bool is_resumed : {false, true}) {
    run({.parts = 2}, kSavedModel, {}, [&](Optimizer& optimizer, int rank) {
      const auto save = [&] { save_checkpoint(optimizer.real(), paths.at(rank < 2 ? 0 : 1), {.keep_last = 1}); };
      if (is_resumed) {
        load_checkpoint(optimizer.real(), list_checkpoints(paths.at(rank < 2 ? 0 : 1)).at(0));
      } else {
        train_step(optimizer, 0, rank);
        save();
      }
      train_step(optimizer, 0, rank);
      if (rank < 2) return save();
      CHECK_FAILS(CheckpointError, "Input/output error", save());
    });
    CHECK(list_saved_steps(paths[0]) == std::vector<std::uint64_t>{1, 2});
    CHECK(list_saved_steps(paths[1]) == std::vector<std::uint64_t>{1});
  }
}

TEST_CASE("a part of a model that saves in the background keeps the last step that all are known to have") {
  const TemporaryFolder directory;
  run({.ranks = 1, .parts = 2}, kSavedModel, {.snapshot = true}, [&](Optimizer& optimizer, int rank) {
    for (int step = 0; step < 4; ++step) {
      train_step(optimizer, step, rank);
      start_saving(optimizer.real(), directory / std::to_string(rank), {.keep_last = 1}).wait();
    }
  });
  CHECK(list_saved_steps(directory / "0") == std::vector<std::uint64_t>{3, 4});
}

TEST_CASE("a part of a model keeps the common step for as long as another part's saves fail, over restarts too") {
  const TemporaryFolder directory;
  const std::array<std::string, 2> paths{directory / "first", directory / "second"};
  const auto train = [&](bool is_resumed, int step_count, int last_common_step) {
    run({.parts = 2}, kSavedModel, {}, [&](Optimizer& optimizer, int rank) {
      const std::string& path = paths.at(rank < 2 ? 0 : 1);
      if (is_resumed) load_checkpoint(optimizer.real(), list_checkpoints(path).at(rank < 2 ? 0 : 1));
      for (int step = 1; step <= step_count; ++step) {
        train_step(optimizer, step, rank);
        if (rank < 2 || step <= last_common_step) save_checkpoint(optimizer.real(), path, {.keep_last = 1});
      }
    });
  };
  train(false, 5, 2);
  CHECK(list_saved_steps(paths[0]) == std::vector<std::uint64_t>{2, 3, 4, 5});
  CHECK(list_saved_steps(paths[1]) == std::vector<std::uint64_t>{1, 2});
  train(true, 2, 0);
  CHECK(list_saved_steps(paths[0]) == std::vector<std::uint64_t>{2, 3, 4});
  train(true, 2, 2);
  CHECK(list_saved_steps(paths[0]) == std::vector<std::uint64_t>{3, 4});
}

TEST_CASE("a background save that fails and is never waited for is reported, without a long wait on rank 0") {
  const TemporaryFolder directory;
  const FaultyFiles faults([](const FileCall& call) { return is_write_of_rank_1(call) ? ENOSPC : 0; });
  const std::string log = capture_stderr([&] {
    run({}, kSavedModel, {.snapshot = true}, [&](Optimizer& optimizer, int rank) {
      for (int step = 0; step < 2; ++step) {
        static_cast<void>(start_saving(optimizer.real(), directory.path(), {.deadline = 20s}));
        train_step(optimizer, step, rank);
      }
    });
  });
  CHECK_CONTAINS(log, "step-0 failed: rank 1 failed to write");
  CHECK_CONTAINS(log, "step-1 failed: cannot write");
  CHECK_CONTAINS(log, "No space left on device");
  CHECK(list_checkpoints(directory.path()).empty());
}

TEST_CASE("rank 0 stops waiting for a rank that has thrown, even if that rank can no longer change the directory") {
  const TemporaryFolder directory;
  const FaultyFiles faults([](const FileCall& call) {
    if (call.name == "unlink" && call.path.find("weights-00001") != std::string::npos) return EROFS;
    if (!is_write_of_rank_1(call)) return 0;
    std::error_code error;  // a dangling link makes the creation of that name fail
    std::filesystem::create_symlink("missing", Path(call.path).replace_extension(detail::kFailedSuffix), error);
    return EROFS;
  });
  const auto body = [&](Optimizer& optimizer, int rank) {
    const PendingSave pending = start_saving(optimizer.real(), directory.path(), {.deadline = 60s});
    if (rank == 1) throw UsageError({"rank 1 stops"});
    train_step(optimizer, 0, rank);
  };
  const std::string log =
      capture_stderr([&] { CHECK_THROWS_AS(run({}, kSavedModel, {.snapshot = true}, body), UsageError); });
  CHECK_CONTAINS(log, "rank 1 failed to write");
}

TEST_CASE("a job that fails during a background save still publishes it") {
  const TemporaryFolder directory;
  const FaultyFiles faults([](const FileCall& call) {
    if (is_write_of_rank_1(call)) std::this_thread::sleep_for(300ms);
    return 0;
  });
  std::latch all_started(2);
  const auto body = [&](Optimizer& optimizer, int /*rank*/) {
    const PendingSave pending = start_saving(optimizer.real(), directory.path());
    all_started.arrive_and_wait();
    detail::EngineAccess::of(optimizer.real())->parts().backend->abort("the job fails");
  };
  run({}, kSavedModel, {.snapshot = true}, body);
  CHECK(verify_checkpoint(directory.path()).ranks == 2);
}

TEST_CASE("a successful save prints nothing, and neither does a failure that wait has thrown") {
  const TemporaryFolder directory;
  const std::string log = capture_stderr([&] {
    run_one_rank([&](Optimizer& optimizer) {
      for (int save = 0; save < 2; ++save)
        static_cast<void>(start_saving(optimizer.real(), directory.path(), {.keep_last = 1}));
      const FaultyFiles faults([](const FileCall& call) { return call.name == "pwrite" ? EIO : 0; });
      CHECK_FAILS(CheckpointError, "Input/output error", start_saving(optimizer.real(), directory.path()).wait());
    });
  });
  CHECK(log.empty());
  CHECK(entries_in(directory.path()) == 1);
}

TEST_CASE("a sync that takes longer than the communicator's timeout does not fail the save") {
  for (const bool is_background : {false, true}) {
    const TemporaryFolder directory;
    const char* slow_file = is_background ? "weights-00001" : detail::kIncompleteMarker;
    const FaultyFiles faults([&](const FileCall& call) {
      if (call.name == "fsync" && call.path.find(slow_file) != std::string::npos) std::this_thread::sleep_for(2500ms);
      return 0;
    });
    run({.deadline = 2s}, kSavedModel, {.snapshot = true}, [&](Optimizer& optimizer, int rank) {
      is_background ? start_saving(optimizer.real(), directory.path()).wait()
                    : save_checkpoint(optimizer.real(), directory.path());
      CHECK(train_step(optimizer, 0, rank).steps == 1);
    });
    CHECK(list_checkpoints(directory.path()).size() == 1);
  }
}

TEST_CASE("file operations that never end on one rank give all ranks an error that names it") {
  run({}, kSavedModel, {}, [&](Optimizer& optimizer, int rank) {
    std::promise<void> work;
    if (rank == 0) work.set_value();
    detail::Consensus& consensus = detail::EngineAccess::of(optimizer.real())->parts().consensus;
    CHECK_FAILS(CheckpointError, "rank 1 did not finish its file operations within 100 ms",
                detail::wait_for_all_ranks(consensus, work.get_future(), 100ms));
  });
}

TEST_CASE("a rank that sees the run's directory late, as on NFS, waits for it") {
  const TemporaryFolder directory;
  const std::string server_path = directory / "run", client_path = directory / "mount";
  std::thread mount([&] {
    detail::wait_until_present(server_path + "/checkpoint-000001-step-0", [](auto elapsed) { return elapsed > 60s; });
    std::this_thread::sleep_for(300ms);
    std::filesystem::create_directory_symlink(server_path, client_path);
  });
  run({}, kSavedModel, {}, [&](Optimizer& optimizer, int rank) {
    CHECK_NOTHROW(save_checkpoint(optimizer.real(), rank == 0 ? server_path : client_path));
    CHECK_FAILS(CheckpointError, "all ranks must see the same folder",
                save_checkpoint(optimizer.real(), rank == 0 ? server_path : directory / "other", {.deadline = 50ms}));
  });
  mount.join();
  CHECK(verify_checkpoint(server_path).ranks == 2);
  CHECK(entries_in(server_path) == 1);
}

TEST_CASE("a file system that cannot sync a directory works, but a file must be synced") {
  for (const int error : {EINVAL, ENOTSUP}) {
    const TemporaryFolder directory;
    std::atomic<bool> fails_for_files = false;
    const FaultyFiles faults([&](const FileCall& call) {
      return call.name == "fsync" && (fails_for_files || std::filesystem::is_directory(call.path)) ? error : 0;
    });
    run_one_rank([&](Optimizer& optimizer) {
      CHECK(consolidate(save_checkpoint(optimizer.real(), directory / "run"), directory / "model").size() == 1);
      fails_for_files = true;
      CHECK_FAILS(CheckpointError, "cannot sync", save_checkpoint(optimizer.real(), directory / "run"));
    });
  }
}

TEST_CASE("prepare_saving finds an unusable directory before the optimizer has any state") {
  const TemporaryFolder directory;
  write_file(directory / "file", "");
  const FaultyFiles faults([&](const FileCall& call) {
    return call.name == "rename" && call.path.find("/bucket/") != std::string::npos ? ENOSYS : 0;
  });
  run({}, [&](Rank& rank) {
    const auto optimizer = rank.construct(kSavedModel, {}, Stage::Two, Format::Fp32);
    CHECK_FAILS(CheckpointError, "Not a directory", prepare_saving(optimizer->real(), directory / "file/run"));
    CHECK_FAILS(CheckpointError, "is empty", prepare_saving(optimizer->real(), ""));
    CHECK_FAILS(CheckpointError, "S3 mounts", prepare_saving(optimizer->real(), directory / "bucket"));
    prepare_saving(optimizer->real(), directory / "new/run");
  });
  CHECK(entries_in(directory / "bucket") == 0);
  CHECK(entries_in(directory / "new/run") == 0);
}

TEST_CASE("a tensor name that no checkpoint can store is refused by the model") {
  Model model;
  const TensorId tensor = model.add({.name = "\xC3\xBC \xE2\x82\xAC \xF0\x9F\x98\x80"});
  CHECK_FAILS(ConfigError, "reserves the tensor name", model.add({.name = "__metadata__"}));
  CHECK_FAILS(ConfigError, "reserves the tensor name", model.tie("__metadata__", tensor));
  for (const char* name :
       {"caf\xE9", "\x80", "\xC3(", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF8\x88\x80\x80\x80"})
    CHECK_FAILS(ConfigError, "is not UTF-8", model.add({.name = name}));
}

TEST_CASE("metadata that JSON would change is refused, with its location") {
  const TemporaryFolder directory;
  run({}, kSavedModel, {}, [&](Optimizer& optimizer, int rank) {
    const auto save = [&](const Json& metadata) {
      save_checkpoint(optimizer.real(), directory.path(), {.metadata = rank == 1 ? metadata : Json()});
    };
    CHECK_FAILS(UsageError, "on rank 1, metadata/best_loss is an infinity or a NaN", save({{"best_loss", HUGE_VAL}}));
    CHECK_FAILS(UsageError, "metadata/losses/1 is an infinity or a NaN", save({{"losses", {0.5, NAN}}}));
    CHECK_FAILS(UsageError, "metadata/state is binary", save({{"state", Json::binary({1, 2})}}));
    const Json metadata{{"absent", nullptr}, {"losses", {1e308, -0.1, 3}}, {"best_loss", "inf"}};
    save(metadata);
    CHECK(load_checkpoint(optimizer.real(), directory.path()).metadata.at(1) == metadata);
  });
}
