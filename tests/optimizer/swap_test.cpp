// NvmeOffload on a file system that misbehaves.
#include <atomic>
#include <filesystem>

#include "support/checks.hpp"
#include "support/faulty_files.hpp"
#include "support/scenario.hpp"
#include "support/temporary_folder.hpp"

using namespace testing;

namespace {

/// Two steps on one tensor. The masters and moments that come of them.
std::vector<Values> state_after_steps(std::size_t elements, Offload offload, const AdamOptions& options) {
  std::vector<Values> state;
  run({.format = Format::Bf16, .ranks = 1, .offload = offload}, model_of({elements}), options,
      [&](Optimizer& optimizer, int /*rank*/) {
        optimizer.write(kA, Field::Master, counting(elements));
        for (const float first : {1.0F, -100.0F}) {
          const auto pass = optimizer.begin_backward();
          pass->write(kA, counting(elements, first));
          pass->finish();
          CHECK(optimizer.step().outcome == Outcome::Applied);
        }
        for (const Field field : {Field::Master, Field::FirstMoment, Field::SecondMoment})
          state.push_back(optimizer.read(kA, field));
      });
  return state;
}

}  // namespace

namespace {

void check_awkward_transfers(std::size_t elements) {
  const std::vector<Values> expected = state_after_steps(elements, Offload::Cpu, {});
  for (const std::size_t buffers : {1U, 3U}) {
    std::size_t calls = 0;
    const FaultyFiles faults([&](FileCall& call) {
      if (call.name == "unlink") return 0;
      if (++calls % 3 == 1) return EINTR;
      if (call.is_direct && buffers == 1) return EINVAL;
      if (call.bytes > 1000) call.bytes = call.bytes * 2 / 3 + 1;
      return 0;
    });
    CHECK((state_after_steps(elements, Offload::Nvme, {.offload = {.buffers = buffers}}) == expected));
    CHECK((calls > 0) == (elements > 0));
  }
}

}  // namespace

TEST_CASE("short transfers, interruptions and a refusal of direct I/O change nothing") {
  for (const std::size_t elements : {0U, 1U, 1023U, 1025U, 300'001U}) check_awkward_transfers(elements);
}

TEST_CASE("nor do they in a file of over a hundred megabytes" * doctest::skip(IS_SANITIZED)) {
  check_awkward_transfers(14'412'000);
}

TEST_CASE("an I/O error reaches every rank in that step and names the file, and the optimizer then refuses to go on") {
  for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
    for (const std::string failing : {"pread", "pwrite"}) {
      for (const int healthy_calls : {0, 3, 5}) {
        const std::array<TemporaryFolder, 3> folders;
        std::atomic<int> left = -1;
        const FaultyFiles faults([&](const FileCall& call) {
          return call.name == failing && call.path.starts_with(folders[1].path()) && left >= 0 && left-- == 0 ? ENOSPC
                                                                                                              : 0;
        });
        run({.ranks = 3, .hardware = hardware}, [&](Rank& rank) {
          const AdamOptions options{.bucket_elements = 96,
                                    .offload = {.directory = folders[static_cast<std::size_t>(rank.rank())].path()}};
          const auto optimizer =
              rank.construct(model_of({std::size_t{6} * 96}), options, Stage::Two, Format::Bf16, Offload::Nvme);
          optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
          if (rank.rank() == 1) left = healthy_calls;
          optimizer->backward({{kA, 1}});
          const std::string message = message_of<IoError>([&] { optimizer->start_step(); });
          CHECK(message.starts_with("shardopt: on rank 1, cannot " + failing.substr(1) + " " + folders[1].path() +
                                    "/shardopt-swap-"));
          CHECK(message.ends_with("No space left on device"));
          CHECK_FAILS(IoError, "has lost its state", optimizer->step());
          CHECK_FAILS(IoError, "has lost its state", optimizer->read(kA, Field::Master));
          rank.construct(model_of({1}), {}, Stage::One, Format::Fp32);  // the communicator is still good
        });
      }
    }
  }
}

TEST_CASE("a disk that is too small is an error at construction") {
  const FaultyFiles faults([](const FileCall& call) { return call.name == "posix_fallocate" ? ENOSPC : 0; });
  run({}, [](Rank& rank) {
    CHECK_FAILS(IoError, "cannot reserve 12288 bytes in ./shardopt-swap-",
                rank.construct(model_of({2048}), {}, Stage::Two, Format::Bf16, Offload::Nvme));
  });
}

TEST_CASE("a swap file has no name, so not even a kill leaves it behind") {
  const TemporaryFolder folder;
  std::atomic<bool> is_in_folder = false;
  const FaultyFiles spy([&](const FileCall& call) { return is_in_folder = call.path.starts_with(folder.path()), 0; });
  run({.offload = Offload::Nvme}, model_of({100}), {.offload = {.directory = folder.path()}},
      [&](Optimizer& /*optimizer*/, int /*rank*/) { CHECK(entries_in(folder.path()) == 0); });
  CHECK(is_in_folder);
}

TEST_CASE("threads and descriptors stay flat over many steps and many optimizers") {
  run({.ranks = 1}, [](Rank& rank) {
    const auto held = [] { return std::pair(entries_in("/proc/self/fd"), entries_in("/proc/self/task")); };
    const auto start = [&] {
      auto optimizer =
          rank.construct(model_of({200}), {.bucket_elements = 128}, Stage::Two, Format::Bf16, Offload::Nvme);
      optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
      return optimizer;
    };
    const auto kept = start();
    const auto before = held();
    for (int step = 0; step < 1000; ++step) {
      kept->backward({{kA, 1}});
      kept->start_step();
    }
    CHECK(kept->steps() == 1000);
    CHECK(held() == before);
    for (int cycle = 0; cycle < 50; ++cycle) start()->step();
    CHECK(held().first == before.first);
    CHECK(held().second <= before.second + 2);  // the last two may be listed for a moment after they were joined
  });
}
