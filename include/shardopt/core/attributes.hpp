#pragma once

// In host code only attributes may depend on the compiler, never a function's body: the linker keeps one copy of an
// inline function, and it may come from any translation unit.
#if defined(__CUDACC__)
#define SHARDOPT_HOST_DEVICE __host__ __device__
#else
#define SHARDOPT_HOST_DEVICE
#endif

// Code that is generic over a lane has no instruction set of its own. It must be inlined, even at -O0, into the
// function that has one.
#define SHARDOPT_INLINE inline __attribute__((always_inline))

// At -O2 GCC leaves short loops rolled, and an array of lanes then lives in memory. nvcc unrolls even loops that are
// rarely run, which multiplies a kernel's size. Its host pass warns about either compiler's pragma.
#if defined(__CUDA_ARCH__)
#define SHARDOPT_UNROLL _Pragma("unroll")
#define SHARDOPT_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define SHARDOPT_UNROLL
#define SHARDOPT_NO_UNROLL
#else
#define SHARDOPT_UNROLL _Pragma("GCC unroll 8")
#define SHARDOPT_NO_UNROLL
#endif
