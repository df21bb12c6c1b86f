#include <algorithm>
#include <array>
#include <bitset>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "machine.hpp"

namespace cuda_double {
namespace {

struct Queue {
  int device = 0;
  std::deque<std::function<bool()>> pending{};
  std::size_t finished = 0;
  bool is_capturing = false;
};

struct Point {
  std::shared_ptr<Queue> queue{};
  std::size_t count = 0;
  [[nodiscard]] bool is_reached() const { return queue == nullptr || queue->finished >= count; }
};

struct EventState {
  int device;
  Point point{};
};

enum class Kind : std::uint8_t { Pageable, Pinned, Device };

struct Allocation {
  std::size_t bytes;
  Kind kind;
};

struct Machine {
  std::recursive_mutex mutex;
  std::mt19937 random;
  std::bitset<kDevices> contexts;
  std::array<std::shared_ptr<Queue>, kDevices> legacy_streams;
  std::map<cudaStream_t, std::shared_ptr<Queue>> streams;
  std::map<cudaEvent_t, std::unique_ptr<EventState>> events;
  std::map<const std::byte*, Allocation> allocations;
  std::vector<std::shared_ptr<Queue>> busy;

  ~Machine() {
    require(streams.empty() && events.empty() && allocations.empty(), "a stream, an event or memory has leaked");
  }
};

Machine machine;
thread_local int selected = 0;
thread_local cudaError_t last_error = cudaSuccess;

template <class Body>
cudaError_t api(const char* name, const Body& body) {
  const auto held = lock();
  cudaError_t result = this_thread().has_driver ? cudaSuccess : cudaErrorInsufficientDriver;
  if (this_thread().failing_call == name) {
    this_thread().failing_call.clear();
    result = this_thread().failure;
  }
  if (result != cudaSuccess) return last_error = result;
  body();
  return cudaSuccess;
}

const std::shared_ptr<Queue>& queue_of(cudaStream_t stream) {
  require(stream != nullptr, "stream 0 means different streams under different compiler flags");
  if (stream != cudaStreamLegacy) {
    require(machine.streams.contains(stream), "a stream does not exist");
    return machine.streams[stream];
  }
  auto& legacy = machine.legacy_streams.at(static_cast<std::size_t>(selected));
  if (legacy == nullptr) legacy = std::make_shared<Queue>(Queue{selected});
  return legacy;
}

EventState& state_of(cudaEvent_t event) {
  require(machine.events.contains(event), "an event does not exist");
  return *machine.events[event];
}

Point end_of(cudaStream_t stream) {
  const std::shared_ptr<Queue>& queue = queue_of(stream);
  require(!queue->is_capturing, "a stream is recorded or waited for during its capture");
  return {queue, queue->finished + queue->pending.size()};
}

// Runs a burst of one stream's work, and says whether there was any.
bool advance() {
  std::erase_if(machine.busy, [](const auto& queue) { return queue->pending.empty(); });
  std::shuffle(machine.busy.begin(), machine.busy.end(), machine.random);
  return std::ranges::any_of(machine.busy, [](const auto& queue) {
    const std::size_t before = queue->finished;
    for (auto burst = 1 + machine.random() % 32; burst > 0 && !queue->pending.empty() && queue->pending.front()();
         --burst) {
      queue->pending.pop_front();
      ++queue->finished;
    }
    return queue->finished > before;
  });
}

// The caller holds the lock once, and other threads get it while there is nothing to run.
void wait_on_host(const Point point) {  // NOLINT(performance-unnecessary-value-param): they may record the event anew
  if (!point.is_reached()) ++this_thread().host_waits;
  while (!point.is_reached()) {
    if (advance()) continue;
    machine.mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    machine.mutex.lock();
  }
}

void enqueue_work(cudaStream_t stream, const std::function<void()>& work) {
  enqueue(stream, [=] { return work(), true; });
}

Kind kind_of(const void* memory, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(memory);
  const auto after = machine.allocations.upper_bound(first);
  if (after == machine.allocations.begin()) return Kind::Pageable;
  const auto& [start, allocation] = *std::prev(after);
  if (first >= start + allocation.bytes) return Kind::Pageable;
  require(first + bytes <= start + allocation.bytes, "a range runs past its allocation");
  return allocation.kind;
}

void* allocate(std::size_t bytes, Kind kind) {
  void* memory = std::memset(::operator new (bytes, std::align_val_t{256}), 0xFF, bytes);
  machine.allocations[static_cast<std::byte*>(memory)] = {bytes, kind};
  return memory;
}

// A free may wait for the device, but need not, and a user's allocator does not.
void release(void* memory, Kind kind) {
  const auto found = machine.allocations.find(static_cast<std::byte*>(memory));
  require(found != machine.allocations.end() && found->second.kind == kind, "a free does not match its allocation");
  std::memset(memory, 0xFF, found->second.bytes);
  machine.allocations.erase(found);
  ::operator delete (memory, std::align_val_t{256});
}

}  // namespace

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

void require(bool holds, const char* violation) {
  if (holds) return;
  std::fprintf(stderr, "the CUDA double: %s\n", violation);
  std::abort();
}

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(machine.mutex); }
int current_device() { return selected; }
bool has_context(int device) {
  const auto held = lock();
  return machine.contexts[static_cast<std::size_t>(device)];
}
void reset_device(int device) {
  const auto held = lock();
  machine.contexts.reset(static_cast<std::size_t>(device));
}
int device_of(cudaStream_t stream) { return queue_of(stream)->device; }
bool is_device_memory(const void* memory, std::size_t bytes) { return kind_of(memory, bytes) == Kind::Device; }

bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  return a < static_cast<const std::byte*>(b) + b_bytes && b < static_cast<const std::byte*>(a) + a_bytes;
}

void enqueue(cudaStream_t stream, std::function<bool()> attempt) {
  const std::shared_ptr<Queue>& queue = queue_of(stream);
  require(!queue->is_capturing, "work would be captured into a graph");
  if (std::ranges::find(machine.busy, queue) == machine.busy.end()) machine.busy.push_back(queue);
  queue->pending.push_back(std::move(attempt));
}

cudaError_t launch(cudaStream_t stream, const std::function<void()>& kernel) {
  return api("launch", [&] {
    require(device_of(stream) == selected, "a kernel is launched on a stream of a device that is not current");
    ++this_thread().launches;
    enqueue_work(stream, kernel);
  });
}

}  // namespace cuda_double

using namespace cuda_double;

// Calls that are not here, such as cudaDeviceSynchronize, fail to link.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered" : "an error of the double's";
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaDriverGetVersion(int* version) {
  return *version = this_thread().has_driver ? CUDART_VERSION : 0, cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  return api(__func__, [&] { *count = kDevices; });
}
cudaError_t cudaGetDevice(int* device) {
  return api(__func__, [&] { *device = selected; });
}
cudaError_t cudaSetDevice(int device) {
  require(device >= 0 && device < kDevices, "a device does not exist");
  return api(__func__, [&] { machine.contexts.set(static_cast<std::size_t>(selected = device)); });
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* /*name*/, void** entry, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  *entry = reinterpret_cast<void*>(
      +[](int device, unsigned* /*flags*/, int* is_active) { return *is_active = has_context(device) ? 1 : 0, 0; });
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return api(__func__, [&] { *memory = allocate(bytes, Kind::Device); });
}
cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return api(__func__, [&] { *memory = allocate(bytes, Kind::Pinned); });
}
cudaError_t cudaFree(void* memory) {
  return api(__func__, [&] { release(memory, Kind::Device); });
}
cudaError_t cudaFreeHost(void* memory) {
  return api(__func__, [&] { release(memory, Kind::Pinned); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* /*lowest*/, int* highest) {
  return api(__func__, [&] { *highest = -5; });
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  require(flags == cudaStreamNonBlocking, "a stream would synchronise with the default stream");
  return api(__func__, [&] {
    const auto queue = std::make_shared<Queue>(Queue{selected});
    machine.streams[*stream = reinterpret_cast<cudaStream_t>(queue.get())] = queue;
  });
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return api(__func__, [&] { require(machine.streams.erase(stream) == 1, "a stream is destroyed twice"); });
}
// Only the status is kept: any work that is enqueued meanwhile ends the program.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return api(__func__, [&] { queue_of(stream)->is_capturing = true; });
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* /*graph*/) {
  return api(__func__, [&] { queue_of(stream)->is_capturing = false; });
}
cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return api(__func__, [&] {
    *status = queue_of(stream)->is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return api(__func__, [&] { wait_on_host(end_of(stream)); });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return api(__func__, [&] { enqueue(stream, [point = state_of(event).point] { return point.is_reached(); }); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return api(__func__, [&] {
    auto state = std::make_unique<EventState>(EventState{selected});
    *event = reinterpret_cast<cudaEvent_t>(state.get());
    machine.events[*event] = std::move(state);
  });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return api(__func__, [&] { require(machine.events.erase(event) == 1, "an event is destroyed twice"); });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return api(__func__, [&] {
    require(state_of(event).device == device_of(stream), "an event is recorded on another device's stream");
    state_of(event).point = end_of(stream);
  });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  bool is_done = false;
  const cudaError_t result = api(__func__, [&] {
    if (!state_of(event).point.is_reached()) advance();
    is_done = state_of(event).point.is_reached();
  });
  return result == cudaSuccess && !is_done ? last_error = cudaErrorNotReady : result;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return api(__func__, [&] { wait_on_host(state_of(event).point); });
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return api(__func__, [&] {
    require(state_of(start).point.is_reached() && state_of(end).point.is_reached(), "an event is timed too early");
    *milliseconds = 1;  // the double keeps no time
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return api(__func__, [&] {
    require(is_device_memory(to, bytes), "cudaMemsetAsync is given host memory");
    enqueue_work(stream, [=] { std::memset(to, value, bytes); });
  });
}

// Pageable memory may be read at once, and makes the host wait when it is written.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return api(__func__, [&] {
    require(!overlap(to, bytes, from, bytes), "a copy overlaps itself");
    if (kind_of(from, bytes) == Kind::Pageable) {
      const std::vector staged(static_cast<const std::byte*>(from), static_cast<const std::byte*>(from) + bytes);
      enqueue_work(stream, [=] { std::ranges::copy(staged, static_cast<std::byte*>(to)); });
    } else {
      enqueue_work(stream, [=] { std::memcpy(to, from, bytes); });
    }
    if (kind_of(to, bytes) == Kind::Pageable) wait_on_host(end_of(stream));
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
