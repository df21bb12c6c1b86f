#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <new>
#include <optional>

#include <cuda_runtime_api.h>

#include <shardopt/core/errors.hpp>
#include <shardopt/core/sizes.hpp>
#include <shardopt/device/device.hpp>
#include <shardopt/kernels/cuda/kernel.hpp>

#if defined(__CUDACC__) && !defined(SHARDOPT_COMPILED_KERNELS)
#include <shardopt/kernels/cuda/dispatch.hpp>
#endif

namespace shardopt {

struct CudaOptions {
  std::optional<int> index{};  ///< unset takes the calling thread's current device
  /// Borrowed; null uses cudaMalloc. Its memory must be free of pending work, on any stream, when it is handed out.
  std::pmr::memory_resource* allocator = nullptr;
  std::pmr::memory_resource* pinned_allocator = nullptr;  ///< borrowed; null uses cudaHostAlloc
};

/// One GPU as a Device. A `cudaStream_t` converts to a Stream, and the default is the legacy default stream. Any thread
/// may call it, and keeps its current device, if that is in use.
class CudaDevice {
 public:
  using Options = CudaOptions;

  explicit CudaDevice(const Options& options = {}) : options_(options), index_(choose(options.index)) {
    // Through the runtime, so that programs need not link the driver.
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &entry, 12000, cudaEnableDefault, nullptr),
          "cudaGetDriverEntryPointByVersion");
    context_state_ = reinterpret_cast<decltype(context_state_)>(entry);
  }

  [[nodiscard]] int index() const { return index_; }

  /// How many GPUs this process sees. None is an error.
  static int count() {
    int devices = 0;
    const cudaError_t result = cudaGetDeviceCount(&devices);
    if (result == cudaSuccess) return devices;
    int driver = 0;
    const bool lacks_driver = cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0;
    throw DeviceError(
        {"no CUDA device can be used: ", lacks_driver ? "no NVIDIA driver is installed" : cudaGetErrorString(result)});
  }

  /// 0 would mean different streams in files compiled with different flags.
  static cudaStream_t native(Stream stream) {
    return stream == Stream{} ? cudaStreamLegacy : static_cast<cudaStream_t>(stream.handle);
  }

  /// Makes this the calling thread's current device for a scope.
  class [[nodiscard]] Selected {
   public:
    explicit Selected(const CudaDevice& device) {
      const int current = current_index();
      if (current == device.index_) return;
      // A thread that never chose is on device 0, and going back to that would start a context there.
      if (device.has_context(current)) previous_ = current;
      check(cudaSetDevice(device.index_), "cudaSetDevice");
    }
    Selected(const Selected&) = delete;
    Selected& operator=(const Selected&) = delete;
    ~Selected() {
      if (previous_ >= 0) detail::while_tearing_down([&] { check(cudaSetDevice(previous_), "cudaSetDevice"); });
    }

   private:
    int previous_ = -1;
  };

  [[nodiscard]] void* allocate(std::size_t bytes, Memory kind) const {
    const Selected selected(*this);
    if (std::pmr::memory_resource* allocator = allocator_of(kind)) return allocator->allocate(bytes, kAlignment);
    void* memory = nullptr;
    const cudaError_t result =
        kind == Memory::Device ? cudaMalloc(&memory, bytes) : cudaHostAlloc(&memory, bytes, cudaHostAllocPortable);
    if (absorb(result, cudaErrorMemoryAllocation)) throw std::bad_alloc();
    check(result, kind == Memory::Device ? "cudaMalloc" : "cudaHostAlloc");
    return memory;
  }

  void deallocate(void* memory, std::size_t bytes, Memory kind) const {
    const Selected selected(*this);
    if (std::pmr::memory_resource* allocator = allocator_of(kind))
      return allocator->deallocate(memory, bytes, kAlignment);
    kind == Memory::Device ? check(cudaFree(memory), "cudaFree") : check(cudaFreeHost(memory), "cudaFreeHost");
  }

  /// It runs beside the default stream, and ahead of the user's kernels, since other ranks wait for its work.
  [[nodiscard]] Stream create_stream() const {
    const Selected selected(*this);
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "cudaStreamCreateWithPriority");
    return stream;
  }

  [[nodiscard]] Event create_event() const {
    const Selected selected(*this);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return {event};
  }

  void destroy(Stream stream) const {
    const Selected selected(*this);
    check(cudaStreamDestroy(native(stream)), "cudaStreamDestroy");
  }
  void destroy(Event event) const {
    const Selected selected(*this);
    check(cudaEventDestroy(native(event)), "cudaEventDestroy");
  }

  void record(Event event, Stream stream) const {
    const Selected selected(*this);
    check(cudaEventRecord(native(event), native(stream)), "cudaEventRecord");
  }
  void wait(Stream stream, Event event) const {
    const Selected selected(*this);
    check(cudaStreamWaitEvent(native(stream), native(event), cudaEventWaitDefault), "cudaStreamWaitEvent");
  }
  [[nodiscard]] bool is_done(Event event) const {
    const Selected selected(*this);
    const cudaError_t result = cudaEventQuery(native(event));
    if (absorb(result, cudaErrorNotReady)) return false;
    check(result, "cudaEventQuery");
    return true;
  }
  void synchronize(Event event) const {
    const Selected selected(*this);
    check(cudaEventSynchronize(native(event)), "cudaEventSynchronize");
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const {
    const Selected selected(*this);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "cudaMemcpyAsync");
  }
  void zero(void* to, std::size_t bytes, Stream stream) const {
    const Selected selected(*this);
    check(cudaMemsetAsync(to, 0, bytes, native(stream)), "cudaMemsetAsync");
  }

  // All are templates, so that a file that launches nothing needs no nvcc.
  template <std::same_as<kernels::Reduce> Kernel>
  void launch(const Kernel& kernel, Stream stream) const {
    launch_kernel(kernel, stream, "launching the reduction");
  }
  template <std::same_as<kernels::Convert> Kernel>
  void launch(const Kernel& kernel, Stream stream) const {
    launch_kernel(kernel, stream, "launching a conversion");
  }
  template <std::same_as<kernels::Tally> Kernel>
  void launch(const Kernel& kernel, Stream stream) const {
    launch_kernel(kernel, stream, "launching the tally");
  }
  template <class Rule>
  void launch(const kernels::Decide& kernel, Stream stream) const {
    launch_kernel(kernel, stream, "launching the verdict");
    launch_kernel<Rule>(kernel, stream, "launching the verdict");
  }
  template <class Rule>
  void launch(const kernels::Update& kernel, Stream stream) const {
    launch_kernel<Rule>(kernel, stream, "launching the update");
  }

  /// CUDA loads a kernel at its first launch, and may wait for the GPU to drain: behind a collective, for ever.
  template <class NoRule = void>
  void load_kernels() const {
    load<NoRule, kernels::Reduce, kernels::Convert, kernels::Tally, kernels::Decide>();
  }
  template <class Rule>
  void load_rule() const {
    load<Rule, kernels::Decide, kernels::Update>();
  }

  /// Throws a UsageError for a stream of the user's that the optimizer's events cannot order.
  void check_stream(Stream stream) const {
    // The engine keeps streams for later calls, which any thread may make.
    if (native(stream) == cudaStreamPerThread) {
      throw UsageError(
          {"cudaStreamPerThread names a different stream on each thread; pass a stream from cudaStreamCreate"});
    }
    const Selected selected(*this);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t result = cudaStreamIsCapturing(native(stream), &status);
    // The legacy stream reports the capture of any blocking stream in this way.
    if (absorb(result, cudaErrorStreamCaptureImplicit) || status != cudaStreamCaptureStatusNone) {
      throw UsageError(
          {"the stream is being captured into a CUDA graph, which cannot hold the optimizer's calls; end the capture "
           "first"});
    }
    check(result, "cudaStreamIsCapturing");
  }

  static void check(cudaError_t result, const char* call) {
    if (result != cudaSuccess) throw DeviceError({call, " failed: ", cudaGetErrorString(result)});
  }

 private:
  static cudaEvent_t native(Event event) { return static_cast<cudaEvent_t>(event.handle); }

  // Whether `result` is the one that the caller deals with, which the user's next cudaGetLastError must then not see.
  static bool absorb(cudaError_t result, cudaError_t expected) {
    if (result == expected && cudaPeekAtLastError() == expected) static_cast<void>(cudaGetLastError());
    return result == expected;
  }

  static int current_index() {
    int current = 0;
    check(cudaGetDevice(&current), "cudaGetDevice");
    return current;
  }

  static int choose(std::optional<int> wanted) {
    const int devices = count();
    const int index = wanted.value_or(current_index());
    if (index < 0 || index >= devices)
      throw ConfigError({"there is no CUDA device ", index, ": this process sees ", devices});
    return index;
  }

  [[nodiscard]] bool has_context(int device) const {
    unsigned flags = 0;
    int is_active = 0;
    return context_state_ == nullptr || context_state_(device, &flags, &is_active) != 0 || is_active != 0;
  }

  [[nodiscard]] std::pmr::memory_resource* allocator_of(Memory kind) const {
    return kind == Memory::Device ? options_.allocator : options_.pinned_allocator;
  }

  template <class Rule, class... Arguments>
  void load() const {
    const Selected selected(*this);
    (check(kernels::CudaKernel<Arguments, Rule>::load(), "loading a kernel"), ...);
  }

  template <class Rule = void, class Arguments>
  void launch_kernel(const Arguments& args, Stream stream, const char* call) const {
    const Selected selected(*this);
    check(kernels::CudaKernel<Arguments, Rule>::launch(args, native(stream)), call);
  }

  Options options_;
  int index_;
  int (*context_state_)(int, unsigned*, int*) = nullptr;
};

}  // namespace shardopt
