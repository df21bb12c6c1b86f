// The practical limit of a Bf16 step: kernels that move its bytes through one flat array, with no tensors, no exact
// norm and no promise about bits. Usage: shardopt_gpu_limits [MODEL]
#include <cub/block/block_reduce.cuh>
#include <cuda_bf16.h>
#include <nlohmann/json.hpp>

#include "launcher.hpp"
#include "models.hpp"
#include "workloads.hpp"

namespace {

using namespace bench;

constexpr unsigned kThreads = 256;
constexpr unsigned kNormLoads = 8;

template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T values[Count];
};
using Floats = Vector<float, 4>;
using Halves = Vector<__nv_bfloat16, 4>;
using WideHalves = Vector<__nv_bfloat16, 8>;

__global__ void sum_squares(const WideHalves* gradients, std::size_t count, float* total) {
  float sum = 0;
  for (unsigned load = 0; load < kNormLoads; ++load) {
    const std::size_t index = (std::size_t{blockIdx.x} * kNormLoads + load) * kThreads + threadIdx.x;
    const WideHalves gradient = gradients[index < count ? index : count - 1];
    for (const float value : gradient.values) sum += value * value;
  }
  sum = cub::BlockReduce<float, kThreads>().Sum(sum);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

__global__ void apply_adam(const Halves* gradients, Floats* state, Halves* weights, std::size_t count) {
  const std::size_t index = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  const Halves gradient = gradients[index];
  Floats master = state[index], mean = state[count + index], square = state[2 * count + index];
  Halves weight;
  for (int k = 0; k < 4; ++k) {
    const float value = gradient.values[k];
    mean.values[k] += (value - mean.values[k]) * 0.1F;
    square.values[k] += (value * value - square.values[k]) * 0.001F;
    master.values[k] -= 1e-3F * mean.values[k] * rsqrtf(square.values[k] + 1e-16F);
    weight.values[k] = master.values[k];
  }
  state[index] = master;
  state[count + index] = mean;
  state[2 * count + index] = square;
  weights[index] = weight;
}

void run(const std::string& model) {
  CudaDevice device;
  Stopwatch watch(device, 15);
  Workloads workloads(watch, cli::make_model(model));
  nlohmann::ordered_json line{{"model", model}, {"copy_gbs", workloads.measure_copy()}};

  const auto update = workloads.make_update(Bf16::kFormats, Format::Bf16);
  const std::size_t count = update.args.gradient.count;
  const DeviceArray total(device, sizeof(float), Memory::Device);
  const cudaStream_t stream = CudaDevice::native(watch.stream());
  const auto launch_norm = [&] {
    sum_squares<<<detail::divide_up(count / 8, kNormLoads * kThreads), kThreads, 0, stream>>>(
        reinterpret_cast<const WideHalves*>(update.args.gradient.data), count / 8,
        reinterpret_cast<float*>(total.data()));
  };
  const auto launch_update = [&] {
    apply_adam<<<detail::divide_up(count / 4, kThreads), kThreads, 0, stream>>>(
        reinterpret_cast<const Halves*>(update.args.gradient.data), reinterpret_cast<Floats*>(update.args.masters.data),
        reinterpret_cast<Halves*>(update.args.weights.data), count / 4);
  };
  line["norm_gbs"] = watch.measure_bandwidth(2 * count, launch_norm);
  line["update_gbs"] = watch.measure_bandwidth(update.bytes, launch_update);
  line["step_ms"] = watch.measure_milliseconds([&] {
    watch.start();
    launch_norm();
    launch_update();
  });
  CudaDevice::check(cudaGetLastError(), "a launch");
  cli::print_line(line);
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] { run(argc > 1 ? argv[1] : "gpt2"); });
}
