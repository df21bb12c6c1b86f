#pragma once

#include <cstddef>

template <class Body>
__global__ void call_with_index(std::size_t count, Body body) {
  const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

template <class Body>
cudaError_t for_each_index(std::size_t count, cudaStream_t stream, const Body& body) {
  constexpr unsigned kThreads = 256;
  call_with_index<<<static_cast<unsigned>((count + kThreads - 1) / kThreads), kThreads, 0, stream>>>(count, body);
  return cudaGetLastError();
}
