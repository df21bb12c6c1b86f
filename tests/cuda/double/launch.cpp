// The double's counterpart of launch.cuh.
#include <atomic>

#include <shardopt/kernels/cuda/grid.hpp>

#include "machine.hpp"
#include "support/host_grid.hpp"

template <shardopt::kernels::GridKernel Kernel>
struct shardopt::kernels::GridLauncher<Kernel> {
  static inline std::atomic<bool> is_loaded = false;

  static cudaError_t load() {
    is_loaded = true;
    return cudaSuccess;
  }

  static cudaError_t launch(const Kernel& kernel, unsigned blocks, cudaStream_t stream) {
    cuda_double::require(blocks > 0 && sizeof kernel <= 4096, "a launch has no blocks, or too many bytes of arguments");
    cuda_double::require(is_loaded, "a kernel would be loaded lazily, which may wait for the whole GPU");
    return cuda_double::launch(stream, [=] { testing::run_grid_on_host(kernel, blocks); });
  }
};

// Both need the launcher above.
#include <shardopt/kernels/cuda/compiled_kernels.cu>

#include "cuda/own_rule_kernels.cu"
