#pragma once

// The only code that needs nvcc.

#include <cstddef>
#include <cstdint>

#include <cuda_runtime.h>

#include <shardopt/kernels/cuda/grid.hpp>
#include <shardopt/kernels/cuda/instructions.hpp>
#include <shardopt/kernels/cuda/tuning.hpp>

namespace shardopt::kernels {

struct CudaBlock {
  template <class T>
  struct PerThread {
    T value;
    __device__ T& operator[](unsigned /*thread*/) { return value; }
  };

  __device__ static std::size_t index() { return blockIdx.x; }
  __device__ static std::size_t count() { return gridDim.x; }

  template <class Phase>
  __device__ static void each_thread(const Phase& phase) {
    phase(threadIdx.x);
  }
  __device__ static void synchronize() { __syncthreads(); }

  template <class T>
  __device__ static PerThread<T> shuffle_down(const PerThread<T>& values, unsigned distance) {
    auto result = __builtin_bit_cast(Words<sizeof(T) / 4>, values);
    for (std::uint32_t& word : result.words) word = __shfl_down_sync(~0U, word, distance);
    return __builtin_bit_cast(PerThread<T>, result);
  }

  __device__ static void add_atomically(std::uint32_t& sum, std::uint32_t term) { atomicAdd(&sum, term); }
  __device__ static void add_atomically(std::uint64_t& sum, std::uint64_t term) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&sum), term);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kBlockThreads, kResidentThreads / Kernel::kBlockThreads)
    run_grid(const Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel.run(CudaBlock{}, shared);
}

template <GridKernel Kernel>
struct GridLauncher<Kernel> {
  static cudaError_t load() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, run_grid<Kernel>);
  }

  // Unlike <<<>>>, this returns its own error, and leaves alone one that the user has yet to collect.
  static cudaError_t launch(const Kernel& kernel, unsigned blocks, cudaStream_t stream) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(blocks);
    config.blockDim = dim3(Kernel::kBlockThreads);
    config.stream = stream;
    return cudaLaunchKernelEx(&config, run_grid<Kernel>, kernel);
  }
};

}  // namespace shardopt::kernels
