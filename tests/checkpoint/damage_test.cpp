// Saves that are interrupted, files that are damaged, and files that are not ours.
#include <csignal>

#include <sys/wait.h>

#include "support/checkpoint_rig.hpp"
#include "support/faulty_files.hpp"

using namespace testing;
namespace fs = std::filesystem;

namespace {

const Model kModel = model_of({200, 7});

/// Saves weights that all equal the number of steps.
void save_at(Optimizer& optimizer, const Path& run_folder, int steps, const SaveOptions& options = {},
             bool in_background = false) {
  while (optimizer.steps() < static_cast<std::uint64_t>(steps)) train_step(optimizer, 0, 0);
  optimizer.write(kA, Field::Master, Values(200, static_cast<float>(steps)));
  in_background ? start_saving(optimizer.real(), run_folder, options).wait()
                : save_checkpoint(optimizer.real(), run_folder, options);
}

void save_once(const Path& run_folder, int steps, const SaveOptions& options = {}) {
  run({.ranks = 3}, kModel, {},
      [&](Optimizer& optimizer, int /*rank*/) { save_at(optimizer, run_folder, steps, options); });
}

std::uint64_t steps_of_newest(const Path& run_folder) {
  std::uint64_t steps = 0;
  run({.ranks = 1}, kModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    load_checkpoint(optimizer.real(), run_folder);
    CHECK(all_equal(optimizer.read(kA, Field::Master), static_cast<double>(steps = optimizer.steps())));
  });
  return steps;
}

void check_refused(const Path& run_folder, const std::string& file, const std::string& cause = "") {
  INFO(file, " ", cause);
  run({}, kModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    const Snapshot before = snapshot_of(optimizer);
    const std::string message = message_of<CheckpointError>([&] { load_checkpoint(optimizer.real(), run_folder); });
    CHECK_MESSAGE((message.find(file) != std::string::npos && message.find(cause) != std::string::npos), message);
    CHECK((snapshot_of(optimizer) == before));
  });
  CHECK_FAILS(IoError, file.c_str(), verify_checkpoint(run_folder));
}

}  // namespace

TEST_CASE("a failure of any write, sync or rename reaches every rank, and the newest checkpoint stays whole") {
  for (const bool in_background : {false, true}) {
    int failures = 0;
    for (int healthy = 0, left = -1; left < 0; ++healthy) {
      const TemporaryFolder folder;
      save_once(folder.path(), 1);
      std::atomic<int> threw = 0;
      {
        left = healthy;
        // The lock file is removed with the optimizer, after the save.
        const FaultyFiles faults([&](const FileCall& call) {
          return call.name != "pread" && !call.path.ends_with(detail::kRunLockName) && left-- == 0 ? ENOSPC : 0;
        });
        run({.ranks = 3}, kModel, {.snapshot = true}, [&](Optimizer& optimizer, int /*rank*/) {
          const std::string message =
              message_of<CheckpointError>([&] { save_at(optimizer, folder.path(), 2, {}, in_background); });
          threw +=
              message.ends_with("No space left on device") && message.find(folder.path()) != std::string::npos ? 1 : 0;
          CHECK(train_step(optimizer, 0, 0).steps == 3);
        });
      }
      CHECK(threw == (left < 0 ? 3 : 0));
      const std::uint64_t newest = steps_of_newest(folder.path());
      CHECK((newest == 2 || threw == 3));
      CHECK(entries_in(folder.path()) == newest);  // nothing of a failed save is left
      failures += threw / 3;
    }
    CHECK(failures >= 40);
  }
}

TEST_CASE("a kill at any moment of a save, or of the removal of an old one, leaves a whole checkpoint") {
  int kills = 0;
  for (int status = 1; status != 0; ++kills) {
    const TemporaryFolder folder;
    save_once(folder.path(), 1);
    const pid_t child = fork();
    if (child == 0) {
      const FaultyFiles faults([left = kills](const FileCall& call) mutable {
        return call.name != "pread" && left-- == 0 ? raise(SIGKILL) : 0;
      });
      save_once(folder.path(), 2, {.keep_last = 1});
      _exit(0);
    }
    waitpid(child, &status, 0);
    REQUIRE((status == 0 || WTERMSIG(status) == SIGKILL));
    CHECK(steps_of_newest(folder.path()) >= (status == 0 ? 2 : 1));
    for (const Path& checkpoint : list_checkpoints(folder.path())) verify_checkpoint(checkpoint);
    save_once(folder.path(), 3, {.keep_last = 1});
    CHECK(steps_of_newest(folder.path()) == 3);
    CHECK(entries_in(folder.path()) == 1);
  }
  CHECK(kills >= 50);
}

TEST_CASE("a truncated, altered, missing or foreign file is named, and no state changes") {
  const TemporaryFolder folder, other;
  save_once(folder.path(), 1);
  save_once(other.path(), 2);
  const Path checkpoint = find_checkpoint(folder.path());
  for (const std::string name : {"weights-00000.safetensors", "moment2-00002.safetensors", "manifest.json"}) {
    const std::string good = read_file(checkpoint / name);
    std::vector<std::string> versions{"", good.substr(0, good.size() - 1), good.substr(0, good.size() / 2), good + " ",
                                      "a text file"};
    for (const std::size_t at : {std::size_t{0}, std::size_t{20}, good.size() / 2, good.size() - 3})
      versions.emplace_back(good)[at] ^= 1;
    if (name != "manifest.json") versions.push_back(read_file(find_checkpoint(other.path()) / name));
    for (const std::string& bad : versions) {
      write_file(checkpoint / name, bad);
      check_refused(folder.path(), name);
    }
    fs::remove(checkpoint / name);
    check_refused(checkpoint, name);
    mkfifo((checkpoint / name).c_str(), 0600);
    check_refused(checkpoint, name, "is not a regular file");
    fs::remove(checkpoint / name);
    write_file(checkpoint / name, good);
  }
  CHECK(steps_of_newest(folder.path()) == 1);
}

TEST_CASE("a manifest is not trusted, even with a good checksum") {
  const TemporaryFolder folder;
  save_once(folder.path(), 1);
  const Path path = find_checkpoint(folder.path()) / "manifest.json";
  const Json good = Json::parse(read_file(path));
  const auto check = [&](const char* pointer, const Json& value, const char* cause,
                         const char* file = "manifest.json") {
    Json bad = good;
    bad.erase("checksum");
    bad[Json::json_pointer(pointer)] = value;
    const std::string rest = bad.dump().substr(1);
    write_file(path, R"({"checksum":")" + detail::checksum_of(rest) + "\",\n" + rest);
    check_refused(folder.path(), file, cause);
  };
  check("/version", 3, "it has format version 3, and this release reads up to version 2");
  check("/required_features", {"quantized_states", "other"}, R"(does not implement: "quantized_states", "other")");
  check("/rounding_seed", 1ULL << 32, "the rounding seed is not a whole number");
  check("/tensors/0/dtype", "I32", "but is not a buffer");
  check("/tensors/0/is_buffer", true, "has moments, or is not all with rank 0");
  check("/files/metadata-00003.json", good["files"].front(), "one file for each rank");
  check("/format", "other", "not the manifest of a shardopt checkpoint");
  check("/ranks", 1 << 20, "one file for each rank");
  check("/ranks", -1, "not a whole number");
  check("/files/..~1..~1secret", good["files"].front(), "one file for each rank");
  check("/tensors/0/shape", {1ULL << 32, 1ULL << 32}, "elements");
  check("/tensors/0/ranges/0", {2, 2, 1}, "number of ranks");
  check("/tensors/0/ranges/0", {0, 2, 1ULL << 63}, "length");
  check("/tensors/0/ranges", Json::array(), "do not cover it");
  check("/tensors/0/ranges", {{0, 1, 200}}, "lacks its part", "weights-00000.safetensors");
  check("/tensors/1/name", "a", "two tensors named");
  check("/tensors", 3, "its JSON is not as expected");
  check("/metadata/0", Json::parse(std::string(100, '[') + std::string(100, ']')), "nested more than 64 deep");
  fs::resize_file(path, Manifest::kMaxBytes + 1);
  check_refused(folder.path(), "manifest.json", "larger than the limit");
}

TEST_CASE("a malformed header is found in a file that holds nothing, even if the manifest was made to match") {
  const TemporaryFolder folder;
  run({.ranks = 2}, model_of({1}), {},
      [&](Optimizer& optimizer, int /*rank*/) { save_checkpoint(optimizer.real(), folder.path()); });
  const Path checkpoint = find_checkpoint(folder.path());
  const std::string name = Manifest::file_name(1, 1);
  std::string bytes = read_file(checkpoint / name);
  bytes.back() = '}';
  write_file(checkpoint / name, bytes);
  Manifest manifest = Manifest::read(checkpoint);
  manifest.files[name].header_checksum = detail::checksum_of(bytes);
  write_file(checkpoint / Manifest::kFileName, manifest.encode());
  CHECK_FAILS(CheckpointError, "moment1-00001.safetensors: its JSON", verify_checkpoint(checkpoint));
}

TEST_CASE("a file that is replaced between a load's two passes is refused") {
  const TemporaryFolder folder, other;
  save_once(folder.path(), 1);
  save_once(other.path(), 2);
  const std::string name = Manifest::file_name(0, 0), replacement = read_file(find_checkpoint(other.path()) / name);
  const Path path = find_checkpoint(folder.path()) / name;
  // The last file's header is read once to parse it, and once more as the first pass ends.
  const FaultyFiles spy([&, headers = 0](const FileCall& call) mutable {
    if (call.path.ends_with(Manifest::file_name(2, 2)) && call.bytes == 8 && ++headers == 2)
      write_file(path, replacement);
    return 0;
  });
  run({.ranks = 1}, kModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    CHECK_FAILS(CheckpointError, "weights-00000.safetensors changed while it was read",
                load_checkpoint(optimizer.real(), folder.path()));
  });
}

TEST_CASE("only the library's own files are ever removed, and none is overwritten") {
  const TemporaryFolder folder, elsewhere;
  save_once(elsewhere.path(), 1);
  save_once(folder.path(), 5);
  fs::create_directory_symlink(find_checkpoint(elsewhere.path()), folder / "checkpoint-000002-step-1");
  const std::vector<std::string> theirs{"notes.txt", "checkpoint-000001-step-5/tokenizer.json",
                                        "checkpoint-000003-step-9/weights-00000.safetensors",
                                        "checkpoint-000004-step-9/manifest.json", "out/model.safetensors"};
  for (const std::string& name : theirs) {
    fs::create_directories(Path(folder / name).parent_path());
    write_file(folder / name, "{}");
  }
  for (const int steps : {3, 3, 2}) save_once(folder.path(), steps, {.keep_last = 2});
  CHECK(steps_of_newest(folder.path()) == 2);  // the last saved, not the furthest
  CHECK(entries_in(folder / "checkpoint-000001-step-5") == 1);
  CHECK((!fs::exists(folder / "checkpoint-000005-step-3") && fs::exists(folder / "checkpoint-000006-step-3")));
  CHECK_FAILS(CheckpointError, "model.safetensors exists already",
              consolidate(folder.path(), folder / "out", {.max_shard_bytes = 1}));
  for (const std::string& name : theirs) CHECK(read_file(folder / name) == "{}");
  CHECK(steps_of_newest(elsewhere.path()) == 1);
}

TEST_CASE("a consolidation that fails leaves no file") {
  const TemporaryFolder folder;
  run({}, kModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.write(kB, Field::Master, Values(7, 1e5));
    save_checkpoint(optimizer.real(), folder.path());
  });
  CHECK_FAILS(CheckpointError, R"("b" has values too large for fp16)",
              consolidate(folder.path(), folder / "out", {.format = Format::Fp16}));
  const FaultyFiles faults(
      [renames = 0](const FileCall& call) mutable { return call.name == "rename" && ++renames == 2 ? ENOSPC : 0; });
  CHECK_FAILS(IoError, "No space left", consolidate(folder.path(), folder / "out", {.max_shard_bytes = 100}));
  CHECK(fs::is_empty(folder / "out"));
}

TEST_CASE("ranks read only the blocks that they need, and consolidation reads no moments") {
  const TemporaryFolder folder;
  const Model model = model_of({1 << 20});
  run({.ranks = 1}, model, {},
      [&](Optimizer& optimizer, int /*rank*/) { save_checkpoint(optimizer.real(), folder.path()); });
  std::size_t weight_bytes = 0, moment_bytes = 0;
  const FaultyFiles spy([&](const FileCall& call) {
    if (call.name == "pread")
      (call.path.find("moment") != std::string::npos ? moment_bytes : weight_bytes) += call.bytes;
    return 0;
  });
  consolidate(folder.path(), folder / "out");
  CHECK(moment_bytes == 0);
  weight_bytes = 0;
  run({.ranks = 4}, model, {.bucket_elements = 1 << 20},
      [&](Optimizer& optimizer, int /*rank*/) { load_checkpoint(optimizer.real(), folder.path()); });
  CHECK(weight_bytes / (1 << 20) == 2 * 4);  // in two passes
  CHECK(moment_bytes / (1 << 20) == 2 * 8);
}

TEST_CASE("an optimizer whose swap file has failed saves nothing") {
  const TemporaryFolder folder;
  for (const bool in_background : {false, true}) {
    std::atomic<bool> is_armed = false;
    const FaultyFiles faults(
        [&](const FileCall& call) { return is_armed && call.path.find("swap") != std::string::npos ? EIO : 0; });
    run({.ranks = 1, .offload = Offload::Nvme}, kModel, {.snapshot = true}, [&](Optimizer& optimizer, int /*rank*/) {
      is_armed = true;
      CHECK_FAILS(IoError, "shardopt-swap-",
                  in_background ? start_saving(optimizer.real(), folder.path()).wait()
                                : save_checkpoint(optimizer.real(), folder.path()));
      CHECK_FAILS(IoError, "has lost its state", save_checkpoint(optimizer.real(), folder.path()));
    });
  }
  CHECK(list_checkpoints(folder.path()).empty());
}

TEST_CASE("a save in the background outlives the state that it has copied") {
  const TemporaryFolder folder;
  std::atomic<bool> is_armed = false;
  const FaultyFiles faults(
      [&](const FileCall& call) { return is_armed && call.path.find("swap") != std::string::npos ? EIO : 0; });
  run({.ranks = 1, .offload = Offload::Nvme}, kModel, {.snapshot = true}, [&](Optimizer& optimizer, int rank) {
    PendingSave pending = start_saving(optimizer.real(), folder.path());
    is_armed = true;
    CHECK_THROWS_AS(train_step(optimizer, 0, rank), IoError);
    CHECK(verify_checkpoint(pending.wait()).tensors.size() == 2);
  });
}

TEST_CASE("after a load that fails in its second pass, only a whole checkpoint will do") {
  const TemporaryFolder folder;
  run({.ranks = 1}, kModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    save_checkpoint(optimizer.real(), folder.path());
    {
      const FaultyFiles faults([reads = 0](const FileCall& call) mutable {
        return call.path.find("moment2") != std::string::npos && call.bytes == 8 && ++reads == 3
                   ? EIO
                   : 0;  // of the header's length
      });
      CHECK_FAILS(CheckpointError, "moment2-00000", load_checkpoint(optimizer.real(), folder.path()));
    }
    CHECK_FAILS(UsageError, "only a whole checkpoint", optimizer.initialize(distinct_value));
    load_checkpoint(optimizer.real(), folder.path());
    CHECK(train_step(optimizer, 0, 0).steps == 1);
  });
}

TEST_CASE("a progress function that throws stops the reading, and is not called again") {
  const TemporaryFolder folder;
  run({}, model_of({3'000'000}), {},
      [&](Optimizer& optimizer, int /*rank*/) { save_checkpoint(optimizer.real(), folder.path()); });
  int calls = 0;
  const auto cancel = [&](std::size_t, std::size_t) { throw UsageError({"cancelled at call ", ++calls}); };
  CHECK_FAILS(UsageError, "cancelled at call 1", verify_checkpoint(folder.path(), cancel));
  CHECK(calls == 1);
}

TEST_CASE("block checksums do not depend on how the bytes arrive") {
  std::string bytes(2 * detail::kBlockBytes + 77, '\0');
  for (std::size_t at = 0; at < bytes.size(); at += 13) bytes[at] = static_cast<char>(at % 251);
  std::string expected;
  for (std::size_t at = 0; at < bytes.size(); at += detail::kBlockBytes)
    expected += detail::checksum_of(std::string_view(bytes).substr(at, detail::kBlockBytes));
  detail::BlockChecksums checksums;
  for (const std::size_t piece : {std::size_t{241}, detail::kBlockBytes - 1, bytes.size()}) {
    for (std::size_t at = 0; at < bytes.size(); at += piece)
      checksums.add(std::as_bytes(std::span(bytes)).subspan(at, std::min(piece, bytes.size() - at)));
    CHECK(checksums.take() == expected);
  }
}
