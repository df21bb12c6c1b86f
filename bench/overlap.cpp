// Times a training step over a slow network beside the time that full overlap allows, and prints one JSON line.
// Sleeping stands in for the model's kernels and for the wire, neither of which would take the host's processors.
#include <atomic>
#include <chrono>
#include <thread>

#include <nlohmann/json.hpp>

#include "launcher.hpp"
#include "models.hpp"
#include "timing.hpp"

namespace {

using namespace shardopt;
using Milliseconds = std::chrono::duration<double, std::milli>;

struct Job {
  launcher::JobFlags flags{.precision = "bf16"};
  int layers = 24;
  int layer_elements = 2'000'000;
  int link = 250;
  double compute = 1;
  int repeats = 3;

  [[nodiscard]] double wire_milliseconds(std::size_t bytes) const { return static_cast<double>(bytes) / link / 1e3; }
};

class ThrottledTransport : public ThreadTransport {
 public:
  ThrottledTransport(ThreadGroup& group, int rank, const Job& job) : ThreadTransport(group, rank), job_(job) {}

  void fetch(const Transfer& transfer, std::size_t stride, std::span<const std::byte*> pieces) {
    ThreadTransport::fetch(transfer, stride, pieces);
    if (is_throttled)
      std::this_thread::sleep_for(Milliseconds(job_.wire_milliseconds(transfer.bytes * (pieces.size() - 1))));
  }

  static inline std::atomic<bool> is_throttled = false;

 private:
  const Job& job_;
};

/// Up to the step. Backward takes twice as long as forward. The gradients' values are left as they are.
void run_passes(AnyOptimizer& optimizer, double layer_milliseconds, Contents contents) {
  const std::size_t units = optimizer.model().unit_count();
  for (UnitId unit = 0; unit < units; ++unit) {
    const auto weights = optimizer.weights(unit);
    std::this_thread::sleep_for(Milliseconds(layer_milliseconds));
  }
  auto pass = optimizer.begin_backward({.last = true});
  for (UnitId unit = units; unit-- > 0;) {
    const auto weights = optimizer.weights(unit);
    static_cast<void>(pass.gradients(unit, contents)[TensorId{unit}]);
    std::this_thread::sleep_for(Milliseconds(2 * layer_milliseconds));
    pass.done(unit);
  }
  pass.finish();
}

void measure(const Job& job, AnyOptimizer& optimizer, const launcher::Ranks& ranks) {
  optimizer.initialize([](TensorId, std::size_t, std::span<float> values) { std::ranges::fill(values, 0.02F); });
  std::vector<double> updates;
  for (int repeat = 0; repeat < 3; ++repeat) {
    run_passes(optimizer, 0, Contents::Zeros);
    static_cast<void>(optimizer.gradient_norm());  // waits for the reductions
    updates.push_back(bench::milliseconds_of([&] { optimizer.step(); }));
  }

  // What a rank sends to gather or reduce the whole model once.
  const std::size_t model_bytes = optimizer.model().total_elements() * size_of(job.flags.strategy().formats.weight) /
                                  static_cast<std::size_t>(ranks.size) * static_cast<std::size_t>(ranks.size - 1);
  const double wire = job.wire_milliseconds(model_bytes), forward = job.compute * wire;
  const auto train = [&] {
    run_passes(optimizer, forward / job.layers, Contents::Unspecified);
    if (!optimizer.step({.overlap = true}).applied())
      throw std::runtime_error("a step was skipped, so its time would mean nothing");
  };
  ranks.barrier();
  ThrottledTransport::is_throttled = true;
  train();  // so that each timed step starts with the last one's gathers under way
  const std::uint64_t sent_before = optimizer.statistics().bytes_sent;
  std::vector<double> steps;
  while (std::ssize(steps) < job.repeats) steps.push_back(bench::milliseconds_of(train));
  if (ranks.rank != 0) return;

  const double update = bench::median(updates), backward_wire = job.flags.stage == 3 ? 2 * wire : wire;
  const double overlapped =
      std::max(forward, wire) + std::max(2 * forward, backward_wire) + update + 2 * wire / job.layers;
  cli::print_line({{"stage", job.flags.stage},
                   {"step_ms", bench::median(steps)},
                   {"limit_ms", 1.15 * overlapped},
                   {"without_overlap_ms", 3 * forward + wire + backward_wire + update},
                   {"model_sizes_sent", static_cast<double>(optimizer.statistics().bytes_sent - sent_before) /
                                            job.repeats / static_cast<double>(model_bytes)}});
}

void run(const Job& job) {
  if (job.flags.ranks < 2 || job.flags.transport != "threads")
    throw std::runtime_error("this benchmark needs two or more ranks, on threads");
  Model model;
  for (UnitId unit = 0; std::cmp_less(unit, job.layers); ++unit)
    model.add({.name = std::to_string(unit), .shape = {static_cast<std::size_t>(job.layer_elements)}, .unit = unit});
  ThreadGroup network(job.flags.ranks);
  const auto body = [&](auto& threads) {
    QueuedCommunicator<ThrottledTransport> comm({network, threads.rank(), job}, {}, true, threads.size());
    AnyOptimizer optimizer(job.flags.strategy(), model, comm,
                           {.max_gradient_norm = 1.0, .offload = {.directory = job.flags.offload_directory}});
    measure(job, optimizer, launcher::ranks_of(threads));
  };
  run_ranks(job.flags.ranks, body);
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(argc, argv, "Times a training step over a slow network, beside its limit.", job.flags,
                          {{"--layers", &job.layers, "Equal layers in the model"},
                           {"--layer-elements", &job.layer_elements, "Elements in each"},
                           {"--link", &job.link, "Megabytes a second that a rank can send"},
                           {"--compute", &job.compute, "The forward pass's time over that of its gathers"},
                           {"--repeats", &job.repeats, "Timed steps"}});
    run(job);
  });
}
