#pragma once

#include <shardopt/kernels/cpu/isa.hpp>
#include <shardopt/kernels/lanes/avx2.hpp>
#include <shardopt/kernels/lanes/avx512.hpp>
#include <shardopt/kernels/lanes/neon.hpp>
#include <shardopt/kernels/lanes/scalar.hpp>

namespace shardopt::kernels {

// `flatten` pulls the lane's operations into the one function that may use their instructions. The loop comes by
// value so that its fields stay in registers: a vector store may alias anything that has an address.
#if defined(__x86_64__)
template <class Loop>
SHARDOPT_AVX2 __attribute__((flatten)) void run_avx2(Loop loop) {
  loop.template run<Avx2Lane>();
}

template <class Loop>
SHARDOPT_AVX512 __attribute__((flatten)) void run_avx512(Loop loop) {
  loop.template run<Avx512Lane>();
}
#endif

/// Runs `loop.run<V>()` with the lane of `isa`, which the processor must support.
template <class Loop>
void run_on([[maybe_unused]] Isa isa, const Loop& loop) {
  // nvcc's device pass refuses a rule that is instantiated on vectors. It emits no host code, so nothing is lost.
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  if (isa == Isa::Avx512) return run_avx512(loop);
  if (isa == Isa::Avx2) return run_avx2(loop);
#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)
  if (isa == Isa::Neon) return loop.template run<NeonLane>();
#endif
  loop.template run<ScalarLane>();
}

}  // namespace shardopt::kernels
