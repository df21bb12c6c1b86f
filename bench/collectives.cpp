// Each collective of a transport, from the call to the arrival of the bytes. Rank 0 reports.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <benchmark/benchmark.h>

#include <shardopt/engine/resources.hpp>

#include "launcher.hpp"

namespace {

using namespace shardopt;

constexpr std::size_t kMaxPieceBytes = std::size_t{8} << 20;

enum class Collective : std::uint8_t { Exchange, AllGather, AllGatherHost, Stop };

/// Rank 0 runs Google Benchmark, and tells the other ranks what to join before each run.
struct Order {
  Collective collective = Collective::Stop;
  std::size_t bytes = 0;
  benchmark::IterationCount iterations = 0;
};

template <class Comm>
class Runner {
 public:
  explicit Runner(Comm& comm)
      : comm_(comm),
        ranks_(static_cast<std::size_t>(comm.size())),
        send_(backend_, ranks_ * kMaxPieceBytes, detail::Placing::Sendable, "sending"),
        receive_(backend_, ranks_ * kMaxPieceBytes, detail::Placing::Device, "receiving") {
    send_.zero();
    receive_.zero();
  }

  void lead() {
    add("exchange", Collective::Exchange);
    add("all_gather", Collective::AllGather);
    add("all_gather_host", Collective::AllGatherHost);
    benchmark::RunSpecifiedBenchmarks();
    agree({});
  }

  void follow() {
    for (Order order = agree({}); order.collective != Collective::Stop; order = agree({})) {
      for (benchmark::IterationCount left = order.iterations; left > 0; --left) run(order);
    }
  }

 private:
  Order agree(const Order& mine) {
    std::vector<Order> all(ranks_);
    comm_.all_gather_host({.send = reinterpret_cast<const std::byte*>(&mine),
                           .receive = reinterpret_cast<std::byte*>(all.data()),
                           .bytes = sizeof mine});
    return all[0];
  }

  void add(const char* name, Collective collective) {
    const auto time = [=, this](benchmark::State& state) {
      const Order order = agree({collective, static_cast<std::size_t>(state.range(0)), state.max_iterations});
      while (state.KeepRunning()) run(order);
      state.SetBytesProcessed(state.iterations() * state.range(0) * comm_.size());
    };
    benchmark::RegisterBenchmark(name, time)->Arg(64)->Arg(64 << 10)->Arg(kMaxPieceBytes)->UseRealTime();
  }

  void run(const Order& order) {
    const Transfer transfer{.send = send_.at(), .receive = receive_.at(), .bytes = order.bytes};
    if (order.collective == Collective::AllGatherHost) return comm_.all_gather_host(transfer);
    if (order.collective == Collective::AllGather) {
      comm_.all_gather(transfer);
    } else {
      // Pieces that are shared in place move only when they are read, so this reads them as a reduction does.
      slice_.count = order.bytes / sizeof(float);
      backend_.launch(kernels::Reduce{.slices = {&slice_, 1, slice_.count},
                                      .pieces = comm_.exchange(transfer),
                                      .piece_count = ranks_,
                                      .shard = sum_.data(),
                                      .squares = &squares_},
                      comm_.stream());
      comm_.release();
    }
    done_.move_to(comm_.stream());
    done_.wait_on_host();
  }

  Comm& comm_;
  std::size_t ranks_;
  detail::BackendFor<Comm> backend_{comm_};
  detail::Buffer send_, receive_;
  std::vector<float> sum_ = std::vector<float>(kMaxPieceBytes / sizeof(float));
  kernels::Slice slice_{};
  kernels::ExactSum squares_{};
  detail::Fence done_{backend_};
};

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    launcher::JobFlags flags;
    const std::vector<std::string> all_arguments(argv + 1, argv + argc);
    benchmark::Initialize(&argc, argv);  // takes its own flags out
    launcher::parse_flags(argc, argv, "Times the collectives. Google Benchmark's flags apply too.", flags, {});
    flags.arguments = all_arguments;
    launcher::start_ranks(flags, [](auto& comm) {
      Runner runner(comm);
      comm.rank() == 0 ? runner.lead() : runner.follow();
    });
  });
}
