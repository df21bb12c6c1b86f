#pragma once

// Defines CudaKernel, which compiles its grids.

#include <cstddef>

#include <shardopt/kernels/cuda/grid_choice.hpp>
#include <shardopt/kernels/cuda/kernel.hpp>

#if defined(__CUDACC__)
#include <shardopt/kernels/cuda/launch.cuh>
#endif

namespace shardopt::kernels {

template <GridKernel Grid>
cudaError_t launch_grid(const Grid& grid, cudaStream_t stream) {
  const std::size_t blocks = grid.blocks();
  return blocks == 0 ? cudaSuccess : GridLauncher<Grid>::launch(grid, static_cast<unsigned>(blocks), stream);
}

template <class... Grids>
cudaError_t load_grids(const GridChoice<Grids...>& /*grids*/) {
  cudaError_t result = cudaSuccess;
  ((result = result == cudaSuccess ? GridLauncher<Grids>::load() : result), ...);
  return result;
}

template <class Arguments, class Rule>
cudaError_t CudaKernel<Arguments, Rule>::load() {
  return load_grids(GridsFor<Arguments, Rule>{});
}

template <class Arguments, class Rule>
cudaError_t CudaKernel<Arguments, Rule>::launch(const Arguments& args, cudaStream_t stream) {
  return GridsFor<Arguments, Rule>::visit_chosen(args, [&](const auto& grid) { return launch_grid(grid, stream); });
}

}  // namespace shardopt::kernels
