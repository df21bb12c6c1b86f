#pragma once

// The optimizer on GPUs. ThreadCommunicator<CudaDevice> comes with this; NCCL is <shardopt/comm/nccl.hpp>.
#include <shardopt/device/cuda_device.hpp>
#include <shardopt/shardopt.hpp>
