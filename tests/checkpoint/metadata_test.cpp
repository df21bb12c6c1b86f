#include "support/checkpoint_rig.hpp"
#include "support/faulty_files.hpp"

using namespace testing;

namespace {

constexpr std::size_t kMetadataBytes = 100'000;

Json make_large_metadata(int rank) { return {{"rank", rank}, {"state", std::string(kMetadataBytes, 'x')}}; }

void save_large_metadata(const Setup& setup, const Path& run_directory) {
  run(setup, model_of({64}), {}, [&](Optimizer& optimizer, int rank) {
    save_checkpoint(optimizer.real(), run_directory, {.metadata = make_large_metadata(rank), .keep_last = 1});
  });
}

}  // namespace

TEST_CASE("a rank sends no large metadata, and reads only its own and rank 0's") {
  constexpr int kRankCount = 12;
  const TemporaryFolder directory;
  std::atomic<std::size_t> sent_bytes = 0, read_bytes = 0;
  save_large_metadata({.ranks = kRankCount,
                       .spy =
                           [&](int /*rank*/, Transfer& transfer) {
                             if (transfer.label.purpose == Purpose::Agreement) sent_bytes += transfer.bytes;
                           }},
                      directory.path());
  CHECK((sent_bytes > 0 && sent_bytes < kMetadataBytes));
  const FaultyFiles spy([&](const FileCall& call) {
    if (call.name == "pread" && call.path.ends_with(".json")) read_bytes += call.bytes;
    return 0;
  });
  run({.ranks = kRankCount}, model_of({64}), {}, [&](Optimizer& optimizer, int rank) {
    const LoadReport report = load_checkpoint(optimizer.real(), directory.path());
    CHECK((report.metadata[static_cast<std::size_t>(rank)] == make_large_metadata(rank)));
  });
  CHECK(read_bytes < kRankCount * kMetadataBytes * 5 / 2);
}

TEST_CASE("every rank can read each saving rank's metadata, a replica's too, and pruning removes its files") {
  const TemporaryFolder directory;
  save_large_metadata({.ranks = 2, .replicas = 2}, directory.path());
  run({.ranks = 3}, model_of({64}), {.snapshot = true}, [&](Optimizer& optimizer, int rank) {
    const std::vector<Json> all = load_checkpoint(optimizer.real(), directory.path()).metadata;
    CHECK(all.size() == 4);
    for (int saving_rank = 0; const Json& value : all) CHECK((value == make_large_metadata(saving_rank++)));
    const LoadReport report = load_checkpoint(optimizer.real(), directory.path());
    start_saving(optimizer.real(), directory.path(), {.metadata = make_large_metadata(7), .keep_last = 1}).wait();
    CHECK(report.metadata[static_cast<std::size_t>(rank)]["rank"] == rank);
    if (rank == 1) CHECK_FAILS(IoError, "metadata-00002.json", report.metadata.at(2));
  });
  CHECK(entries_in(directory.path()) == 1);
  CHECK(verify_checkpoint(directory.path()).metadata.back()["rank"] == 7);
}

TEST_CASE("a damaged or missing metadata file fails the load on every rank") {
  const TemporaryFolder directory;
  save_large_metadata({.ranks = 4}, directory.path());
  const Path path = find_checkpoint(directory.path()) / "metadata-00003.json";
  write_file(path, make_large_metadata(2).dump());
  for (const char* cause : {"metadata-00003.json is damaged", "metadata-00003.json: No such file"}) {
    run({}, model_of({64}), {}, [&](Optimizer& optimizer, int /*rank*/) {
      CHECK_FAILS(CheckpointError, cause, load_checkpoint(optimizer.real(), directory.path()));
    });
    CHECK_FAILS(IoError, cause, verify_checkpoint(directory.path()));
    std::filesystem::remove(path);
  }
}

TEST_CASE("a replica that cannot write its metadata fails the save, and leaves nothing") {
  const TemporaryFolder directory;
  const FaultyFiles faults([](const FileCall& call) {
    return call.path.ends_with("metadata-00003.json.partial") && call.name == "pwrite" ? ENOSPC : 0;
  });
  run({.ranks = 2, .replicas = 2}, model_of({64}), {.snapshot = true}, [&](Optimizer& optimizer, int rank) {
    const SaveOptions options{.metadata = make_large_metadata(rank)};
    CHECK_FAILS(CheckpointError, "No space left", save_checkpoint(optimizer.real(), directory.path(), options));
    CHECK_FAILS(CheckpointError, "No space left", start_saving(optimizer.real(), directory.path(), options).wait());
  });
  CHECK(entries_in(directory.path()) == 0);
}
