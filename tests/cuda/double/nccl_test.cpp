#include <filesystem>
#include <fstream>

#include <shardopt/conformance.hpp>

#include "cuda/cuda_rig.hpp"
#include "machine.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

using namespace testing;
using namespace std::chrono_literals;
using cuda_double::this_thread;

namespace {

/// One GPU for each rank.
void run_nccl(int ranks, const NcclOptions& options, const std::function<void(NcclCommunicator&)>& body) {
  run_ranks(ranks, [&](auto& threads) {
    NcclCommunicator comm(nccl_seat(threads), {options.deadline, options.reduction, {.index = threads.rank()}});
    body(comm);
  });
}

void train(NcclCommunicator& comm, Stage stage, const Model& model, const std::function<void(Optimizer&)>& body) {
  run_on_nccl(Topology(comm), comm.rank(), [&](Rank& rank) {
    const auto optimizer =
        rank.construct(model, {.bucket_elements = 64, .buffers = {.prefetch_units = 0}}, stage, Format::Bf16);
    optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
    body(*optimizer);
  });
}

ncclComm_t create_user_communicator(const NcclSeat& seat, const CudaDevice& device, int blocking) {
  const CudaDevice::Selected selected(device);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking;
  ncclComm_t comm = nullptr;
  ncclCommInitRankConfig(&comm, seat.size, seat.id, seat.rank, &config);
  return comm;
}

}  // namespace

TEST_CASE("NCCL conforms and trains under either reduction") {
  for (const int ranks : {1, 2, 3, 5}) {
    for (const Reduction reduction : {Reduction::Ordered, Reduction::Native}) {
      run_nccl(ranks, {.reduction = reduction}, [&](NcclCommunicator& comm) {
        this_thread().reduce_scatters = 0;
        check_nccl(comm);
        CHECK((this_thread().reduce_scatters > 0) == (reduction == Reduction::Native));
        check_abort(comm);
      });
    }
  }
}

TEST_CASE("hybrid sharding sums in order within a machine, and natively across") {
  std::deque<ThreadGroup> groups;
  while (groups.size() < 4) groups.emplace_back(2);
  run_ranks(4, [&](auto& threads) {
    const auto rank = static_cast<std::size_t>(threads.rank());
    this_thread().host = rank < 2 ? "node" : "other";
    ThreadCommunicator<> row(groups[rank / 2], threads.rank() % 2), column(groups[2 + rank % 2], threads.rank() / 2);
    NcclCommunicator shards(nccl_seat(row), {.device = {.index = row.rank()}});
    NcclCommunicator replicas(nccl_seat(column), {.device = {.index = row.rank()}});
    CHECK((shards.reduction() == Reduction::Ordered && replicas.reduction() == Reduction::Native));
    run_on_nccl(Topology(shards).with_replicas(replicas), threads.rank(), [](Rank& hybrid) {
      check_against_reference(Scenario(1), {.format = Format::Bf16, .replicas = 2},
                              play(Scenario(1), hybrid, Stage::Three, Format::Bf16));
    });
  });
}

TEST_CASE("the reduction is ordered on one machine, and native across several") {
  for (const bool is_spread : {false, true}) {
    run_ranks(3, [&](auto& threads) {
      this_thread().host = is_spread && threads.rank() == 2 ? "other" : "node";
      const NcclCommunicator comm(nccl_seat(threads), {.device = {.index = threads.rank()}});
      CHECK(comm.reduction() == (is_spread ? Reduction::Native : Reduction::Ordered));
    });
  }
}

TEST_CASE("a native reduction sums in fp32, unless it is asked to be narrow") {
  for (const Reduction reduction : {Reduction::Native, Reduction::NativeNarrow}) {
    run_nccl(8, {.reduction = reduction}, [&](NcclCommunicator& comm) {
      train(comm, Stage::Two, model_of({256}), [&](Optimizer& optimizer) {
        optimizer.backward({{kA, comm.rank() == 0 ? 256 : 1}});
        const Values mean = optimizer.read(kA, Field::Gradient);
        CHECK(all_equal(mean, 32.875) == (reduction == Reduction::Native));
        CHECK(all_near(mean, 32.875, 0.03));
      });
    });
  }
}

TEST_CASE("ranks that ask for different reductions are told so") {
  run_ranks(2, [&](auto& threads) {
    const Reduction reduction = threads.rank() == 0 ? Reduction::Ordered : Reduction::Native;
    NcclCommunicator comm(nccl_seat(threads), {.reduction = reduction, .device = {.index = threads.rank()}});
    CHECK_FAILS(MismatchError, "the reduction is Ordered on rank 0 and Native on rank 1",
                train(comm, Stage::One, model_of({1}), {}));
  });
}

TEST_CASE("a borrowed communicator stays the user's, also after a failure") {
  for (const int blocking : {0, 1}) {
    run_ranks(2, [&](auto& threads) {
      const CudaDevice device({.index = 4 + threads.rank()});
      ncclComm_t own = create_user_communicator(nccl_seat(threads), device, blocking);
      CHECK_FAILS(ConfigError, "device.index is 0, but the NCCL communicator is on device",
                  NcclCommunicator(own, {.device = {.index = 0}}));
      for (const bool fails : {false, true}) {
        NcclCommunicator comm(own);
        CHECK(comm.device().index() == device.index());
        fails ? check_abort(comm) : check_nccl(comm);
      }
      CHECK(ncclCommDestroy(own) == ncclSuccess);
    });
  }
}

TEST_CASE("NCCL 2.27 trains, and frees a borrowed communicator after a failure") {
  run_ranks(2, [&](auto& threads) {
    const int version = std::exchange(this_thread().nccl_version, 22705);
    ncclComm_t own = create_user_communicator(nccl_seat(threads), CudaDevice({.index = threads.rank()}), 1);
    {
      NcclCommunicator comm(own);
      check_nccl(comm);
      CHECK(cuda_double::is_allocated(own));
      check_abort(comm);
    }
    CHECK(!cuda_double::is_allocated(own));
    this_thread().nccl_version = version;
  });
}

TEST_CASE("an older NCCL is refused with both versions") {
  run_ranks(1, [&](auto& threads) {
    const int version = std::exchange(this_thread().nccl_version, 22602);
    CHECK_FAILS(ConfigError, "has loaded NCCL 2.26.2, but NcclCommunicator needs 2.27 or later",
                NcclCommunicator(nccl_seat(threads)));
    this_thread().nccl_version = version;
  });
}

TEST_CASE("ranks meet through a file, which is theirs alone and is then removed") {
  const auto file = std::filesystem::temp_directory_path() / ("shardopt rendezvous " + std::to_string(getpid()));
  run_ranks(3, [&](auto& threads) {
    NcclCommunicator comm(nccl_seat(file, threads.rank(), 3), {.device = {.index = threads.rank()}});
    CHECK(comm.size() == 3);
  });
  CHECK(!std::filesystem::exists(file));
  CHECK_FAILS(CommunicationError, "rank 0 did not write", nccl_seat(file, 1, 2, 20ms));
  CHECK_FAILS(ConfigError, "the rank is 2", nccl_seat(file, 2, 2));
  std::ofstream(file) << "somebody's";
  CHECK_FAILS(CommunicationError, "give each job a path of its own", nccl_seat(file, 0, 2));
  CHECK(std::filesystem::file_size(file) == 10);
  std::filesystem::remove(file);
}

TEST_CASE("a set-up that NCCL refuses, or that a rank stays away from, is an error") {
  run_ranks(2, [&](auto& threads) {
    CHECK_FAILS(CommunicationError, "NCCL reports: invalid usage", NcclCommunicator(nccl_seat(threads)));  // on one GPU
    const NcclSeat seat = nccl_seat(threads);
    if (seat.rank == 1) return;
    CHECK_FAILS(CommunicationError, "the set-up failed on rank 0: not all ranks arrived within 50 ms",
                NcclCommunicator(seat, {50ms}));
  });
}

TEST_CASE("a rank that dies frees the user's own wait for the stream, and no step is applied") {
  for (const bool is_silent : {false, true}) {
    run_nccl(2, {.deadline = is_silent ? 2s : 60s}, [&](NcclCommunicator& comm) {
      train(comm, Stage::Two, model_of({64}), [&](Optimizer& optimizer) {
        const auto lease = optimizer.weights(0);
        optimizer.read(kA, Field::Master);
        this_thread().aborts_silently = is_silent && comm.rank() == 1;
        if (comm.rank() == 1) return comm.abort("it is dying");
        const char* cause =
            is_silent ? "the reduction of unit 0 (bucket 0) failed on rank 0: not all ranks arrived within 2000 ms"
                      : "remote process exited";
        CHECK_FAILS(CommunicationError, cause, {
          optimizer.backward({{kA, 1}});
          optimizer.start_step();
          cudaStreamSynchronize(CudaDevice::native(comm.stream()));
          comm.poll();
        });
        Values own_shard = lease->read(kA)();
        own_shard.resize(32);
        CHECK(all_equal(own_shard, 1));
      });
    });
  }
}

TEST_CASE("a rank commits no step whose gradients its peer's abort has left stale") {
  std::atomic<bool> has_aborted = false;
  run_nccl(2, {}, [&](NcclCommunicator& comm) {
    train(comm, Stage::Two, model_of({64}), [&](Optimizer& optimizer) {
      const auto lease = optimizer.weights(0);
      optimizer.read(kA, Field::Master);
      if (comm.rank() == 1) {
        optimizer.backward({{kA, 1}});
        optimizer.start_step();
        this_thread().aborts_silently = this_thread().abort_releases_peers = true;
        comm.abort("it is dying");
        has_aborted = true;
        return;
      }
      while (!has_aborted) std::this_thread::yield();
      optimizer.backward({{kA, 1}});
      CHECK_FAILS(CommunicationError, "a step was refused, because one of ranks 0 and 1 has aborted", optimizer.step());
      CHECK(lease->read(kA)()[0] == 1);
    });
  });
}

TEST_CASE("ranks that gather different units commit no step") {
  Model model = model_of({64, 64, 64});
  model.keep_resident(2);
  run_nccl(2, {}, [&](NcclCommunicator& comm) {
    train(comm, Stage::Three, model, [&](Optimizer& optimizer) {
      const auto resident = optimizer.weights(2);
      CHECK_THROWS_AS(([&] {
                        optimizer.weights(static_cast<UnitId>(comm.rank()));
                        optimizer.backward({{kC, 1}});
                        optimizer.step();
                      }()),
                      Error);
      CHECK(resident->read(kC)()[32 * static_cast<std::size_t>(comm.rank())] == 1);  // in its own shard
    });
  });
}

TEST_CASE("host gathers are compared first, and may be of any size") {
  run_nccl(2, {}, [](NcclCommunicator& comm) {
    const Values mine = counting(700'001, static_cast<float>(comm.rank()) * 700'001);
    Values all(2 * mine.size());
    Transfer transfer{
        {}, reinterpret_cast<const std::byte*>(mine.data()), reinterpret_cast<std::byte*>(all.data()), 4 * mine.size()};
    comm.all_gather_host(transfer);
    CHECK(all == counting(all.size()));
    transfer.bytes = comm.rank() == 0 ? 4 : 8;
    CHECK_FAILS(MismatchError, "ranks make different calls", comm.all_gather_host(transfer));
  });
}

TEST_CASE("a step may have more collectives than the watchdog follows at once") {
  run_nccl(2, {}, [](NcclCommunicator& comm) {
    train(comm, Stage::Two, model_of({std::size_t{64} * 600}), [](Optimizer& optimizer) {
      optimizer.backward({{kA, 1}});
      CHECK(optimizer.step().norm == std::sqrt(64.0 * 600));
    });
  });
}
