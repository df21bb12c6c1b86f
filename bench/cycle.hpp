#pragma once

// What the cycle is, whichever interface it goes through.

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>
#include <sys/resource.h>

#include <shardopt/device/affinity.hpp>
#include <shardopt/device/cpu_executor.hpp>

#include "flags.hpp"
#include "models.hpp"
#include "timing.hpp"

namespace bench {

inline constexpr double kLearningRate = 1e-3, kWeightDecay = 0.01, kMaxNorm = 1;

struct CycleJob {
  launcher::JobFlags flags{.ranks = 1};
  std::string model = "gpt2";
  std::string interface = "any";
  int repeats = 7;
  int accumulate = 1;
  bool push = false;
  bool once_per_step = false;
  bool idle = false;
  bool shapes = false;

  void parse(int argc, char** argv) {
    launcher::parse_flags(argc, argv,
                          "Times the optimizer cycle: take one gradient per tensor, average over the ranks, clip to "
                          "norm 1, apply AdamW, and make the new weights usable on every rank.",
                          flags,
                          {{"--model", &model, cli::kModelHelp},
                           {"--interface", &interface, "any; typed, for bf16 at stage 2; or c, on threads"},
                           {"--repeats", &repeats, "Timed cycles"},
                           {"--accumulate", &accumulate, "Micro-batches in a cycle"},
                           {"--push", &push, "Push each gradient, rather than write it in place"},
                           {"--once-per-step", &once_per_step, "At stage 1, send only the sum of the micro-batches"},
                           {"--idle", &idle, "Gradients are zero, and moments are turning subnormal"},
                           {"--shapes", &shapes, "Only print the model's layers of shapes, for a peer"}});
  }
};

template <class T>
void fill_random(std::span<T> values, float deviation, std::minstd_rand& random) {
  std::uniform_real_distribution<float> uniform(-std::sqrt(3.0F) * deviation, std::sqrt(3.0F) * deviation);
  for (T& value : values) value = T(uniform(random));
}

/// Copying one of these stands in for computing it, on the rank's share of the processors, as the peers' copies have.
class PreparedGradients {
 public:
  PreparedGradients(const CycleJob& job, const shardopt::Model& model, float loss_scale, std::minstd_rand& random)
      : cpu_(shardopt::detail::fair_thread_count(job.flags.ranks), shardopt::Isa::Scalar) {
    const shardopt::Format format = job.flags.strategy().formats.gradient;
    for (std::size_t index = 0; index < model.tensors().size(); ++index) {
      const std::size_t count = model.elements({index});
      gradients_.push_back({storage_.emplace_back(count * size_of(format)).data(), count, format});
      if (!job.idle) gradients_.back().visit([&](auto gradient) { fill_random(gradient, 1e-3F * loss_scale, random); });
    }
  }

  const shardopt::Elements& operator[](shardopt::TensorId tensor) const { return gradients_[tensor.index]; }

  void copy(shardopt::TensorId tensor, void* to) const { cpu_.copy(to, (*this)[tensor].data, (*this)[tensor].bytes()); }

 private:
  mutable shardopt::CpuExecutor cpu_;
  std::vector<std::vector<std::byte>> storage_;
  std::vector<shardopt::Elements> gradients_;
};

/// One rank's way through one interface.
struct Cycle {
  int rank, ranks;
  std::function<void()> barrier;
  std::function<void(bool is_last)> run_passes;  ///< a forward and a backward one
  std::function<bool()> step;                    ///< whether it was applied, once the new weights are usable
  std::size_t plan_bytes = 0;
  double construct_milliseconds = 0;

  /// Collective. Rank 0 prints one JSON line.
  void time(const CycleJob& job) const {
    std::vector<double> times;
    for (int repeat = -kWarmUps; repeat < job.repeats; ++repeat) {
      barrier();
      const double elapsed = milliseconds_of([&] {
        for (int micro = 1; micro <= job.accumulate; ++micro) run_passes(micro == job.accumulate);
        if (!step()) throw std::runtime_error("a step was skipped, so its time would mean nothing");
        barrier();
      });
      if (repeat >= 0) times.push_back(elapsed);
    }
    if (rank == 0) print(job, times);
    barrier();
  }

 private:
  static constexpr int kWarmUps = 2;

  // With each shared page split among the processes that map it. It is the peak, as nothing is freed between steps.
  static std::size_t pss_kib() {
    std::ifstream rollup("/proc/self/smaps_rollup");
    std::size_t kib = 0;
    for (std::string word; rollup >> word;) {
      if (word == "Pss:") rollup >> kib;
    }
    return kib;
  }

  void print(const CycleJob& job, const std::vector<double>& times) const {
    const auto rounded = [](double value) { return std::round(value * 1e3) / 1e3; };
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    const auto kib_per_rank_mib = 1024 * static_cast<std::size_t>(job.flags.transport == "threads" ? ranks : 1);
    cli::print_line({{"peer", "shardopt"},
                     {"model", job.model},
                     {"stage", job.flags.stage},
                     {"precision", job.flags.precision},
                     {"ranks", ranks},
                     {"repeats", job.repeats},
                     {"offload", job.flags.offload != "none"},
                     {"stock", false},
                     {"transport", job.flags.transport},
                     {"median_ms", rounded(median(times))},
                     {"min_ms", rounded(*std::min_element(times.begin(), times.end()))},
                     {"construct_ms", rounded(construct_milliseconds)},
                     {"peak_rss_mib", static_cast<std::size_t>(usage.ru_maxrss) / kib_per_rank_mib},
                     {"plan_mib", (plan_bytes + (1 << 19)) >> 20},
                     {"peak_pss_mib", pss_kib() / kib_per_rank_mib}});
  }
};

void time_c_interface(const CycleJob& job, const shardopt::Model& model);

}  // namespace bench
