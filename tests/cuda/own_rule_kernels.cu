// What a program with SHARDOPT_COMPILED_KERNELS compiles for a rule of its own.
#include <shardopt/kernels/cuda/dispatch.hpp>

#include "../../examples/own_rule/rms_prop.hpp"

template struct shardopt::kernels::CudaKernel<shardopt::kernels::Decide, RmsProp>;
template struct shardopt::kernels::CudaKernel<shardopt::kernels::Update, RmsProp>;
