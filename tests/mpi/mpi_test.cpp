// Runs under mpirun, with any number of ranks from 2 up.
#define DOCTEST_CONFIG_IMPLEMENT
#include <thread>

#include <shardopt/comm/mpi.hpp>
#include <shardopt/conformance.hpp>

#include "support/checks.hpp"
#include "support/rig_on_device.hpp"
#include "support/scenario.hpp"

using namespace testing;
using namespace std::chrono_literals;

static_assert(Communicator<MpiCommunicator> && AllocatesSendBuffers<MpiCommunicator>);

namespace {

const std::array kVariants{MpiOptions{.deadline = 60s}, MpiOptions{.deadline = 60s, .overlap = false},
                           MpiOptions{.deadline = 60s, .shared_memory = false},
                           MpiOptions{.deadline = 60s, .shared_memory = false, .max_message_bytes = 1000}};

void with_optimizer(const MpiOptions& options, const std::function<void(Optimizer&, int rank)>& body) {
  MPI_Barrier(MPI_COMM_WORLD);
  MpiCommunicator comm(MPI_COMM_WORLD, options);
  RankOf rank(comm, {});
  const auto optimizer = rank.construct(model_of({512, 512}), {.bucket_elements = 512}, Stage::Three, Format::Fp32);
  optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
  body(*optimizer, comm.rank());
}

}  // namespace

TEST_CASE("the MPI communicator conforms") {
  for (const MpiOptions& options : kVariants) {
    MpiCommunicator comm(MPI_COMM_WORLD, options);
    CHECK(check_transfers(comm) == 21);
    check_abort(comm);
  }
}

TEST_CASE("hybrid sharding gives the bits that it gives on threads, in place and in messages" *
          doctest::test_suite("hybrid")) {
  int rank = 0, ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (std::uint64_t seed = 0; const int shards : {2, ranks / 2}) {
    MPI_Comm row = MPI_COMM_NULL, column = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank / shards, rank, &row);
    MPI_Comm_split(MPI_COMM_WORLD, rank % shards, rank, &column);
    for (const Stage stage : kStages) {
      const MpiOptions options{.deadline = 60s, .shared_memory = ++seed % 2 == 0};
      MpiCommunicator within(row, options), across(column, options), all(MPI_COMM_WORLD, options);
      const auto topology = Topology(within).with_replicas(across).with_verdict(all);
      RankOf hybrid(topology, rank, {});
      const Scenario scenario(seed);
      const Setup setup{.stage = stage, .format = kFormats[seed % 3], .ranks = shards, .replicas = ranks / shards};
      const Trajectory found = play(scenario, hybrid, stage, setup.format);
      check_against_reference(scenario, setup, found);
      if (rank == 0) CHECK(found.is_identical_to(play(scenario, setup)));
    }
    MPI_Comm_free(&row);
    MPI_Comm_free(&column);
  }
}

TEST_CASE("ranks of one machine read each other's pieces in place, unless one of them opts out") {
  int world_rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  for (const bool all_agree : {true, false}) {
    MpiCommunicator comm(MPI_COMM_WORLD, {.shared_memory = all_agree || world_rank != 1});
    const auto ranks = static_cast<std::size_t>(comm.size());
    auto* send = static_cast<std::byte*>(comm.allocate(ranks * 64));
    std::fill_n(send, ranks * 64, std::byte{1});
    std::vector<std::byte> receive(ranks * 64);
    comm.exchange({.send = send, .receive = receive.data(), .bytes = 64});
    comm.release();
    comm.deallocate(send, ranks * 64);
    CHECK(static_cast<std::size_t>(std::count(receive.begin(), receive.end(), std::byte{1})) ==
          (all_agree ? 0 : 64 * (ranks - 1)));
  }
}

TEST_CASE("MPI gives the same bits as threads, in place, in messages and in chunks") {
  std::uint64_t runs = 0;
  for (const Format format : kFormats) {
    for (const MpiOptions& options : kVariants) {
      MpiCommunicator comm(MPI_COMM_WORLD, options);
      RankOf rank(comm, {});
      const Scenario scenario = runs % 2 == 0 ? Scenario(runs) : Scenario(runs + 2, model_of({2501}));
      const Trajectory expected = play(scenario, {.format = format, .ranks = comm.size()});
      for (const Stage stage : kStages) {
        // Shuffled gradients take extra buffers, which are not shared.
        CHECK(play(scenario, rank, stage, format, {.pushes = true, .shuffles = ++runs % 4 == 1})
                  .is_identical_to(expected));
      }
    }
  }
  CHECK(runs == 36);
}

TEST_CASE("the user's own messages and sub-communicators are left alone") {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  int value = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &request);
  {
    MpiCommunicator comm(half);
    CHECK(check_transfers(comm) == 21);
    const int mine = 42;
    MPI_Send(&mine, 1, MPI_INT, comm.rank(), 0, half);
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(value == 42);
  MPI_Comm_free(&half);
  CHECK_FAILS(UsageError, "MPI_COMM_NULL", const MpiCommunicator none(MPI_COMM_NULL));
}

TEST_CASE("gathering different units is caught at the gather") {
  with_optimizer({}, [](Optimizer& optimizer, int rank) {
    CHECK_FAILS(MismatchError, "in the gather of unit 1", optimizer.weights(rank == 0 ? 1 : 0));
  });
}

TEST_CASE("a rank that leaves is noticed at once") {
  with_optimizer({}, [](Optimizer& optimizer, int rank) {
    if (rank != 1) CHECK_FAILS(CommunicationError, "rank 1 has left", optimizer.step());
  });
}

TEST_CASE("an absent rank is named at the deadline") {
  with_optimizer({.deadline = 2s}, [](Optimizer& optimizer, int rank) {
    if (rank != 1) CHECK_FAILS(CommunicationError, "rank 1 did not arrive within 2000 ms", optimizer.step());
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) CHECK_FAILS(CommunicationError, "rank 1 did not arrive", optimizer.step());
  });
}

TEST_CASE("after a failure in mid-transfer, MPI never touches the optimizer's freed buffers") {
  for (const auto delay : {0ms, 3ms, 10ms}) {
    {
      MpiCommunicator comm(MPI_COMM_WORLD, {.shared_memory = false});
      PartitionedOptimizer<Stage::One, Fp32> optimizer(model_of({9 << 20}), comm, {.bucket_elements = 9 << 20});
      optimizer.initialize([](TensorId, std::size_t, std::span<float>) {});
      const auto train = [&] {
        optimizer.begin_backward().finish();
        std::this_thread::sleep_for(delay);
        if (comm.rank() == 0) comm.abort("on purpose");
        optimizer.step();
      };
      CHECK_FAILS(CommunicationError, "on purpose", train());
    }
    MPI_Barrier(MPI_COMM_WORLD);  // lets MPI go on with whatever is under way
  }
}

int main(int argc, char** argv) {
  const bool is_plain = argc > 1 && std::string_view(argv[1]) == "--plain-init";
  const bool refused_early =
      message_of<UsageError>([] { const MpiCommunicator comm(MPI_COMM_WORLD); }).ends_with("first");
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, is_plain ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &provided);
  const int status = doctest::Context(argc, argv).run();
  MPI_Finalize();
  return refused_early ? status : 1;
}
