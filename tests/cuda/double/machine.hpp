#pragma once

// A stand-in for a machine with GPUs, linked in place of the CUDA, NCCL and cuBLAS libraries. It ends the program when
// a call breaks their documented contracts. Work runs only while some host thread waits, in a random order. It is a
// test aid: passing on it is not running on a GPU.

#include <cstddef>
#include <functional>
#include <mutex>
#include <string>

#include <cuda_runtime_api.h>
#include <nccl.h>

namespace cuda_double {

inline constexpr int kDevices = 8;

/// What a test sets or reads for the calling thread.
struct ThreadState {
  std::string host = "node";
  bool has_driver = true;
  std::string failing_call{};  ///< fails once
  cudaError_t failure = cudaSuccess;
  std::size_t launches = 0;
  std::size_t host_waits = 0;
  std::size_t reduce_scatters = 0;
  int nccl_version = 22809;
  /// An abort still signals the peers: their running collective ends with stale pieces, and later ones run as usual.
  bool abort_releases_peers = false;
  bool aborts_silently = false;  ///< as when a machine loses power: its peers are not told
};
ThreadState& this_thread();

[[nodiscard]] bool has_context(int device);
void reset_device(int device);

[[nodiscard]] bool is_allocated(ncclComm_t comm);

// The rest is for the doubles themselves.

void require(bool holds, const char* violation);
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();
[[nodiscard]] int current_device();
[[nodiscard]] int device_of(cudaStream_t stream);
[[nodiscard]] bool is_device_memory(const void* memory, std::size_t bytes);
[[nodiscard]] bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes);

/// `attempt` is called whenever it is first in its stream, until it returns true.
void enqueue(cudaStream_t stream, std::function<bool()> attempt);
cudaError_t launch(cudaStream_t stream, const std::function<void()>& kernel);

}  // namespace cuda_double
