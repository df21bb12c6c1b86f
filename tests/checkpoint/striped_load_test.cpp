// Loads in which each rank needs only a small part of each checksummed block.
#include "support/checkpoint_rig.hpp"
#include "support/faulty_files.hpp"

using namespace testing;

namespace {

constexpr std::size_t kStripedElementCount = 1'200'001;
const Model kStripedModel = model_of({kStripedElementCount});

Path save_counting_weights(const Path& run_directory, int rank_count) {
  run({.ranks = rank_count}, kStripedModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.write(kA, Field::Master, counting(kStripedElementCount));
    save_checkpoint(optimizer.real(), run_directory);
  });
  return find_checkpoint(run_directory);
}

void flip_bit(const Path& path, std::size_t offset) {
  std::string bytes = read_file(path);
  bytes.at(offset) ^= 1;
  write_file(path, bytes);
}

}  // namespace

TEST_CASE("a load reads at most 2.5 times the data, at any number of ranks") {
  const TemporaryFolder directory;
  const Path checkpoint = save_counting_weights(directory / "run", 3);
  consolidate(checkpoint, directory / "model");
  for (const int rank_count : {2, 16}) {
    for (const bool is_pretrained : {false, true}) {
      std::size_t read_bytes = 0;
      const FaultyFiles spy([&](const FileCall& call) {
        // The end of a file is unaligned, so its direct read fails and is repeated through the page cache.
        if (call.is_direct && call.bytes % detail::kFileAlignment != 0) return EINVAL;
        read_bytes += call.bytes;
        return 0;
      });
      run({.stage = Stage::Three, .ranks = rank_count}, kStripedModel, {.bucket_elements = 1 << 19},
          [&](Optimizer& optimizer, int /*rank*/) {
            is_pretrained ? load_pretrained(optimizer.real(), directory / "model")
                          : load_checkpoint(optimizer.real(), checkpoint);
            CHECK((optimizer.read(kA, Field::Master) == counting(kStripedElementCount)));
          });
      CHECK(read_bytes <= kStripedElementCount * (is_pretrained ? 4 : 12) * 5 / 2);
    }
  }
}

TEST_CASE("damage in any block of a striped load is found before any state changes") {
  const TemporaryFolder directory;
  const Path file = save_counting_weights(directory.path(), 1) / Manifest::file_name(0, 0);
  for (std::size_t offset = 5000; offset < 4 * kStripedElementCount; offset += detail::kBlockBytes) {
    flip_bit(file, offset);
    run({.ranks = 2, .replicas = 2}, kStripedModel, {}, [&](Optimizer& optimizer, int /*rank*/) {
      CHECK_FAILS(CheckpointError, "weights-00000.safetensors is damaged",
                  load_checkpoint(optimizer.real(), directory.path()));
      CHECK(all_equal(optimizer.read(kA, Field::Master), 1));
    });
    flip_bit(file, offset);
  }
}

TEST_CASE("a bit that changes between the two passes of a striped load is found") {
  const TemporaryFolder directory;
  const Path file = save_counting_weights(directory.path(), 1) / Manifest::file_name(0, 0);
  run({}, kStripedModel, {}, [&](Optimizer& optimizer, int rank) {
    const LoadOptions options;
    detail::Parts& parts = detail::EngineAccess::of(optimizer.real())->parts();
    detail::Loader loader(parts, detail::Archive::of_checkpoint(file.parent_path()), file.parent_path(), options);
    loader.verify();
    parts.consensus.together<IoError>([&] {
      if (rank == 0) flip_bit(file, 3'000'000);
    });
    CHECK_FAILS(CheckpointError, "changed while it was read", loader.load());
  });
}

TEST_CASE("each rank checks the blocks of its own copy of a checkpoint") {
  const TemporaryFolder directory;
  const Path checkpoint = save_counting_weights(directory / "run", 1), copy = directory / "copy";
  std::filesystem::copy(checkpoint, copy);
  flip_bit(copy / Manifest::file_name(0, 0), 5000);
  run({}, kStripedModel, {}, [&](Optimizer& optimizer, int rank) {
    CHECK_FAILS(CheckpointError, "copy/weights-00000.safetensors is damaged",
                load_checkpoint(optimizer.real(), rank == 0 ? checkpoint : copy));
  });
}
