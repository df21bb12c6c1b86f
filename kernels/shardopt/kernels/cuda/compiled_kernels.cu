// The kernels of the built-in rules as an object file, for programs that define SHARDOPT_COMPILED_KERNELS.
#include <shardopt/kernels/cuda/dispatch.hpp>
#include <shardopt/kernels/rules/adam.hpp>
#include <shardopt/kernels/rules/lion.hpp>
#include <shardopt/kernels/rules/sgd.hpp>

namespace shardopt::kernels {

template struct CudaKernel<Reduce>;
template struct CudaKernel<Convert>;
template struct CudaKernel<Tally>;
template struct CudaKernel<Decide>;
template struct CudaKernel<Decide, Adam>;
template struct CudaKernel<Update, Adam>;
template struct CudaKernel<Decide, Sgd>;
template struct CudaKernel<Update, Sgd>;
template struct CudaKernel<Decide, Lion>;
template struct CudaKernel<Update, Lion>;

}  // namespace shardopt::kernels
