// Times the host's share of a job that is far too large to run, and prints one JSON line. One rank is real, and makes
// every call; its device has no large memory, and its peers only echo it.
#include <cstring>

#include <nlohmann/json.hpp>
#include <sys/mman.h>

#include "launcher.hpp"
#include "models.hpp"
#include "timing.hpp"

namespace {

using namespace shardopt;

/// Runs the verdict, and drops the work on weights, gradients and state, as if it had been enqueued on a GPU.
class HollowDevice : public HostDevice {
 public:
  HollowDevice() : HostDevice({.threads = 1}) {}

  static void* allocate(std::size_t bytes, Memory /*kind*/) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory != MAP_FAILED ? memory : throw std::bad_alloc();
  }
  static void deallocate(void* memory, std::size_t bytes, Memory /*kind*/) { munmap(memory, bytes); }

  static void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) {
    if (bytes < kLarge) std::memcpy(to, from, bytes);
  }
  static void zero(void* to, std::size_t bytes, Stream /*stream*/) {
    if (bytes < kLarge) std::memset(to, 0, bytes);
  }

  template <class... Rule, class Kernel>
  void launch(const Kernel& kernel, Stream stream) {
    if constexpr (std::same_as<Kernel, kernels::Tally> || std::same_as<Kernel, kernels::Decide>)
      HostDevice::launch<Rule...>(kernel, stream);
  }

 private:
  static constexpr std::size_t kLarge = 1 << 15;  // above the verdict's copies
};

class EchoCommunicator {
 public:
  explicit EchoCommunicator(int ranks) : ranks_(ranks) {}

  HollowDevice& device() { return device_; }
  [[nodiscard]] int rank() const { return ranks_ / 2; }
  [[nodiscard]] int size() const { return ranks_; }
  static Stream stream() { return {}; }
  static Pieces exchange(const Transfer& transfer) { return {.first = transfer.receive, .stride = transfer.bytes}; }
  static void release() {}
  void all_gather(const Transfer& transfer) const {
    if (transfer.label.purpose == Purpose::Verdict) all_gather_host(transfer);
  }
  void all_gather_host(const Transfer& transfer) const {
    for (std::size_t rank = 0; std::cmp_less(rank, ranks_); ++rank)
      std::memmove(transfer.receive + rank * transfer.bytes, transfer.send, transfer.bytes);
  }
  static void poll() {}
  static void wait(Event /*event*/) {}
  static void abort(std::string_view /*reason*/) {}

 private:
  int ranks_;
  HollowDevice device_;
};

/// The shapes of Llama 3 70B, with any number of layers.
Model llama(std::size_t layers) {
  constexpr std::size_t kWidth = 8192, kKeys = 1024, kHidden = 28672, kVocabulary = 128256;
  const std::vector<Shape> layer{{kWidth}, {kWidth, kWidth},  {kKeys, kWidth},   {kKeys, kWidth},  {kWidth, kWidth},
                                 {kWidth}, {kHidden, kWidth}, {kHidden, kWidth}, {kWidth, kHidden}};
  Model model;
  for (UnitId unit = 0; unit < layers + 2; ++unit) {
    for (const Shape& shape : unit == 0 || unit > layers ? std::vector<Shape>{{kVocabulary, kWidth}} : layer) {
      model.add({.name = std::to_string(model.tensors().size()), .shape = shape, .unit = unit});
    }
  }
  return model;
}

void run_step(AnyOptimizer& optimizer) {
  const std::size_t units = optimizer.model().unit_count();
  for (UnitId unit = 0; unit < units; ++unit) optimizer.weights(unit).release();
  auto pass = optimizer.begin_backward({.last = true});
  for (UnitId unit = units; unit-- > 0;) {
    const auto weights = optimizer.weights(unit);
    const auto gradients = pass.gradients(unit);
    for (const TensorId tensor : optimizer.layout().tensors_of(unit)) static_cast<void>(gradients[tensor]);
    pass.done(unit);
  }
  pass.finish();
  if (!optimizer.step().applied()) throw std::runtime_error("a step was skipped, so its time would mean nothing");
}

void run(const Strategy& strategy, const Model& model, int ranks) {
  EchoCommunicator comm(ranks);
  std::optional<AnyOptimizer> optimizer;
  const double plan = bench::milliseconds_of([&] { static_cast<void>(AnyOptimizer::plan(strategy, model, ranks)); });
  const double construct = bench::milliseconds_of([&] { optimizer.emplace(strategy, model, comm); });
  const double initialize =
      bench::milliseconds_of([&] { optimizer->initialize([](TensorId, std::size_t, std::span<float>) {}); });
  std::vector<double> steps;
  while (steps.size() < 9) steps.push_back(bench::milliseconds_of([&] { run_step(*optimizer); }));
  cli::print_line({{"elements", model.total_elements()},
                   {"ranks", ranks},
                   {"stage", strategy.stage},
                   {"buckets", optimizer->layout().buckets().size()},
                   {"plan_ms", plan},
                   {"construct_ms", construct},
                   {"initialize_ms", initialize},
                   {"step_ms", bench::median(steps)}});
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    launcher::JobFlags flags{.stage = 3, .precision = "bf16"};
    int ranks = 1024, layers = 80;
    launcher::parse_flags(
        argc, argv, "Times the host's share of a simulated job on very many GPUs.", flags,
        {{"--simulated-ranks", &ranks, "Ranks in the job"}, {"--layers", &layers, "80 make 70 billion parameters"}});
    if (flags.offload != "none") throw std::runtime_error("this benchmark does not offload");
    run(flags.strategy(), llama(static_cast<std::size_t>(layers)), ranks);
  });
}
