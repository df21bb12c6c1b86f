#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <shardopt/device/task.hpp>
#include <shardopt/kernels/arguments.hpp>
#include <shardopt/kernels/rules/adam.hpp>

namespace shardopt {

/// A queue of work that runs in order, such as a `cudaStream_t`. The default is the device's own: on the host, the
/// calling thread.
struct Stream {
  void* handle;

  constexpr Stream(void* native = nullptr) : handle(native) {}
  bool operator==(const Stream&) const = default;
};

/// A point in a stream. Waiting uses the latest record at the time of the call; with none, it is already past.
struct Event {
  void* handle = nullptr;
};

enum class Memory : std::uint8_t {
  Device,
  Pinned,  ///< host memory that copies may use while the host runs on
};

/// Memory, streams, events, copies and kernel launches. Calls that take a stream only enqueue. All ordering logic
/// lives above this seam, so a device only maps calls. A call that fails throws a DeviceError.
template <class D>
concept Device = requires(D& device, void* to, const void* from, std::size_t bytes, Stream stream, Event event) {
  // Aligned to kAlignment; throws std::bad_alloc.
  { device.allocate(bytes, Memory::Device) } -> std::same_as<void*>;
  device.deallocate(to, bytes, Memory::Device);

  { device.create_stream() } -> std::same_as<Stream>;
  { device.create_event() } -> std::same_as<Event>;
  device.destroy(stream);
  device.destroy(event);

  device.record(event, stream);
  device.wait(stream, event);
  { device.is_done(event) } -> std::same_as<bool>;
  device.synchronize(event);

  // Either side of a copy may be host memory.
  device.copy(to, from, bytes, stream);
  device.zero(to, bytes, stream);

  device.launch(kernels::Reduce{}, stream);
  device.launch(kernels::Convert{}, stream);
  device.launch(kernels::Tally{}, stream);
  device.template launch<Adam>(kernels::Decide{}, stream);
  device.template launch<Adam>(kernels::Update{}, stream);
};

/// A device whose streams can run any function of the host's.
template <class D>
concept RunsHostTasks = Device<D> && requires(D& device, Stream stream, Task task) {
  device.enqueue(stream, task);
};

}  // namespace shardopt
