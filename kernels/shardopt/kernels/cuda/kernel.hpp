#pragma once

#include <cuda_runtime_api.h>

namespace shardopt::kernels {

/// All that CudaDevice knows of a kernel. dispatch.hpp defines the members, either in the file that constructs the
/// optimizer or, under SHARDOPT_COMPILED_KERNELS, once in compiled_kernels.cu.
template <class Arguments, class Rule = void>
struct CudaKernel {
#if !defined(__CUDACC__) && !defined(SHARDOPT_COMPILED_KERNELS)
  static_assert(sizeof(Arguments) == 0,
                "shardopt: construct an optimizer on a CUDA device in a file that nvcc compiles, or define "
                "SHARDOPT_COMPILED_KERNELS and link compiled_kernels.cu");
#endif

  static cudaError_t load();
  static cudaError_t launch(const Arguments& args, cudaStream_t stream);
};

}  // namespace shardopt::kernels
