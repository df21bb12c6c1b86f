// Times an offloaded step beside its limit, and prints one JSON line.
//   --offload nvme: beside the time in which the same disk reads and rewrites the same bytes.
//   --offload cpu:  on a simulated GPU with a slow link, beside its transfers alone and its update alone.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include <nlohmann/json.hpp>
#include <sys/resource.h>

#include "bare_disk.hpp"
#include "launcher.hpp"
#include "models.hpp"

namespace {

using namespace shardopt;
using bench::median;
using bench::milliseconds_of;
using Json = nlohmann::ordered_json;

struct Job {
  launcher::JobFlags flags{.precision = "bf16", .ranks = 1, .offload = "nvme"};
  std::string model = "gpt2";
  int repeats = 5;
  int link = 2000;
  bool on_device = false;
};

/// Runs a backward pass, and times the step after it.
template <class Comm>
double time_step(AnyOptimizer& optimizer, Comm& comm) {
  auto pass = optimizer.begin_backward({.last = true});
  for (UnitId unit = optimizer.model().unit_count(); unit-- > 0;) {
    const auto gradients = pass.gradients(unit, Contents::Unspecified);
    for (const TensorId tensor : optimizer.layout().tensors_of(unit)) {
      std::fill_n(gradients[tensor].data, gradients[tensor].bytes(), std::byte{0x3A});  // small in every format
    }
    pass.done(unit);
  }
  pass.finish();
  float first = 0;
  optimizer.read(TensorId{0}, Field::Gradient, 0, {&first, 1});  // waits for the reductions
  const detail::Owned done(comm.device(), comm.device().create_event());
  return milliseconds_of([&] {
    if (!optimizer.step().applied()) throw std::runtime_error("a step was skipped, so its time would mean nothing");
    comm.device().record(done, comm.stream());
    comm.wait(done);
  });
}

AnyOptimizer make_optimizer(const Job& job, auto& comm) {
  const AnyOptions options{.max_gradient_norm = 1.0,
                           .buffers = {.open_units = 1, .leased_units = 1},
                           .offload = {.update_on = job.on_device ? Processor::Gpu : Processor::Cpu,
                                       .threads = 1,
                                       .directory = job.flags.offload_directory}};
  AnyOptimizer optimizer(job.flags.strategy(), cli::make_model(job.model), comm, options);
  optimizer.initialize([](TensorId, std::size_t, std::span<float> values) { std::ranges::fill(values, 0.02F); });
  return optimizer;
}

/// It has no name in its directory, but the process can still reach it.
std::filesystem::path find_swap_file() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (read_symlink(entry.path()).filename().string().starts_with("shardopt-swap-")) return entry.path();
  }
  throw std::runtime_error("the optimizer has no swap file open");
}

void time_nvme(const Job& job, Json& line) {
  run_ranks(1, [&](auto& comm) {
    AnyOptimizer optimizer = make_optimizer(job, comm);
    // The first write to reserved space is slower. Memory is read now, so that the bare disk's buffers do not count.
    for (int warm_up = 0; warm_up < 2; ++warm_up) time_step(optimizer, comm);
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);

    bench::BareDisk disk;
    bench::DiskRace race;
    while (std::ssize(race.ours) < job.repeats) {
      race.ours.push_back(time_step(optimizer, comm));
      race.time_bare([&](std::size_t depth) { return disk.read_and_rewrite(find_swap_file(), depth); });
    }
    const MemoryPlan plan = optimizer.memory_plan();
    line.update({{"elements", optimizer.model().total_elements()},
                 {"step", race.result()},
                 {"disk_mib", plan.disk >> 20},
                 {"weights_and_gradient_mib", (plan.weights + plan.gradient_shard) >> 20},
                 {"peak_rss_mib", usage.ru_maxrss >> 10}});
  });
}

/// The CPU, posing as a GPU whose copies take a set time and none of the processor's. So they move nothing large, and
/// the results are meaningless; but streams, events and the update are real.
class SlowLinkDevice : public HostDevice {
 public:
  struct Options {
    const std::atomic<double>* bytes_a_second = nullptr;
  };

  SlowLinkDevice(const Options& options, int /*neighbours*/)
      : HostDevice({.threads = 1}), rate_(*options.bytes_a_second) {}

  void* allocate(std::size_t bytes, Memory kind) { return std::memset(HostDevice::allocate(bytes, kind), 0, bytes); }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
    if (rate_ == 0 || bytes < kSmall) return HostDevice::copy(to, from, bytes, stream);
    const std::chrono::duration<double> duration(static_cast<double>(bytes) / rate_);
    enqueue(stream, [duration] { std::this_thread::sleep_for(duration); });
  }

 private:
  static constexpr std::size_t kSmall = 1 << 16;
  const std::atomic<double>& rate_;
};

void time_slow_link(const Job& job, Json& line) {
  std::atomic<double> rate = 0;
  const auto body = [&](auto& comm) {
    AnyOptimizer optimizer = make_optimizer(job, comm);
    time_step(optimizer, comm);  // with real copies, so that every buffer holds ordinary numbers
    std::vector<double> steps, updates;
    for (int repeat = 0; repeat < job.repeats; ++repeat) {
      rate = 1e18;
      updates.push_back(time_step(optimizer, comm));
      rate = job.link * 1e6;
      steps.push_back(time_step(optimizer, comm));
    }
    // The busier direction is up: the new weights, or else the gradient, masters and moments.
    const MemoryPlan plain =
        AnyOptimizer::plan({.stage = Stage::Two, .formats = job.flags.strategy().formats}, optimizer.model(), 1);
    const std::size_t bytes = job.on_device ? plain.gradient_shard + plain.masters + plain.moments : plain.weights;
    const double transfers = static_cast<double>(bytes) / rate * 1e3;
    const double update = median(updates);
    const double bucket_share = static_cast<double>(optimizer.layout().bucket_elements()) /
                                static_cast<double>(optimizer.model().total_elements());
    line.update({{"step_ms", median(steps)},
                 {"transfers_ms", transfers},
                 {"update_ms", update},
                 {"limit_ms", 1.15 * std::max(transfers, update) + bucket_share * std::min(transfers, update)}});
  };
  run_ranks<SlowLinkDevice>(1, body, {.device = {&rate}});
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(argc, argv, "Times one rank's offloaded step beside its limit.", job.flags,
                          {{"--model", &job.model, cli::kModelHelp},
                           {"--repeats", &job.repeats, "Timed steps"},
                           {"--link", &job.link, "Megabytes a second each way, for --offload cpu"},
                           {"--on-device", &job.on_device, "Stream the state through the device's kernel"}});
    if (job.flags.ranks != 1 || job.flags.offload == "none")
      throw std::runtime_error("this benchmark has one rank, and offloads");
    Json line{{"model", job.model}, {"offload", job.flags.offload}};
    job.flags.offload == "nvme" ? time_nvme(job, line) : time_slow_link(job, line);
    cli::print_line(line);
  });
}
