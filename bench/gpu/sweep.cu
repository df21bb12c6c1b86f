// Times the kernels under each GridTuning, and prints a row for each: percentages of a copy's bandwidth.
// Usage: shardopt_gpu_sweep [MODEL]
#include <cstdio>

#include <shardopt/kernels/cuda/dispatch.hpp>

#include "launcher.hpp"
#include "models.hpp"
#include "workloads.hpp"

namespace {

using namespace bench;
using namespace shardopt::kernels;

class Sweep {
 public:
  explicit Sweep(const Model& model) : workloads_(watch_, model), copy_bandwidth_(workloads_.measure_copy()) {
    std::printf("a copy moves %.0f GB/s\n", copy_bandwidth_);
    std::puts("threads width rows  loads stores |  update  single compact  single |    norm  1 rank  accum. 8 ranks");
  }

  template <unsigned Threads, std::size_t Width>
  void time_rows() {
    time_hints<Threads, Width, 1>();
    time_hints<Threads, Width, 2>();
    time_hints<Threads, Width, 4>();
  }

 private:
  template <unsigned Threads, std::size_t Width, std::size_t Rows>
  void time_hints() {
    time_tuning<GridTuning<Threads, Width, Rows>>();
    time_tuning<GridTuning<Threads, Width, Rows, CacheHint::Streaming, CacheHint::Streaming>>();
    if constexpr (Threads == 256) {
      time_tuning<GridTuning<Threads, Width, Rows, CacheHint::Streaming, CacheHint::None>>();
      time_tuning<GridTuning<Threads, Width, Rows, CacheHint::None, CacheHint::Streaming>>();
    }
  }

  template <class Tuning>
  void time_tuning() {
    const auto get_name = [](CacheHint hint) { return hint == CacheHint::None ? "plain" : "stream"; };
    std::printf("%7u %5zu %4zu %6s %6s |", Tuning::kBlockThreads, Tuning::Pack::kWidth, Tuning::kRows,
                get_name(Tuning::kLoadHint), get_name(Tuning::kStoreHint));
    time_update<Tuning, Bf16, Format::Fp32>();
    time_update<Tuning, Bf16, Format::Bf16>();
    time_update<Tuning, Bf16Compact, Format::Fp32>();
    time_update<Tuning, Bf16Compact, Format::Bf16>();
    std::printf(" |");
    using Grid = ReduceGrid<Format::Bf16, Tuning>;
    time_grid<Grid>(workloads_.make_norm(Format::Bf16));
    time_grid<Grid>(workloads_.make_reduce(Format::Bf16, 1, false));
    time_grid<Grid>(workloads_.make_reduce(Format::Bf16, 1, true));
    time_grid<Grid>(workloads_.make_reduce(Format::Bf16, 8, false));
    std::puts("");
  }

  template <class Tuning, class Preset, Format Gradient>
  void time_update() {
    using Fixed = FixedFormats<Gradient, Format::Bf16, Preset::kFormats.splits_masters>;
    time_grid<UpdateGrid<Adam, Fixed, Tuning>>(workloads_.make_update(Preset::kFormats, Gradient));
  }

  template <class Grid, class Arguments>
  void time_grid(const Workload<Arguments>& workload) {
    const double bandwidth = watch_.measure_bandwidth(workload.bytes, [&] {
      CudaDevice::check(launch_grid(Grid{workload.args}, CudaDevice::native(watch_.stream())), "a launch");
    });
    std::printf(" %7.1f", 100 * bandwidth / copy_bandwidth_);
  }

  CudaDevice device_;
  Stopwatch watch_{device_, 5};
  Workloads workloads_;
  double copy_bandwidth_;
};

template <unsigned... Threads>
void time_block_sizes(Sweep& sweep) {
  ((sweep.time_rows<Threads, 4>(), sweep.time_rows<Threads, 8>()), ...);
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Sweep sweep(cli::make_model(argc > 1 ? argv[1] : "gpt2-medium"));
    time_block_sizes<128, 256, 512>(sweep);
  });
}
