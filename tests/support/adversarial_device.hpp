#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <random>

#include <shardopt/device/host_device.hpp>

namespace testing {

using namespace shardopt;

/// A Device that does all that a GPU is allowed to do, at the worst moment.
///
/// The host cannot touch its memory, fresh and freed memory hold NaN, and no work runs until the host waits. Then
/// what the wait needs runs, in a seeded random order; with an odd seed, so does some other work that is ready.
/// Writing out of bounds or after a free ends the program when the device is destroyed.
class AdversarialDevice {
 public:
  struct Options {
    std::uint64_t seed = 0;
    HostOptions host{};
  };

  static constexpr bool kReadsHostMemory = false;

  explicit AdversarialDevice(const Options& options, int neighbours = 1);
  AdversarialDevice(const AdversarialDevice&) = delete;
  AdversarialDevice& operator=(const AdversarialDevice&) = delete;
  ~AdversarialDevice();

  [[nodiscard]] CpuExecutor& executor() { return host_.executor(); }
  [[nodiscard]] std::size_t allocated(Memory kind) const {
    return kind == Memory::Device ? device_bytes_ : pinned_bytes_;
  }
  [[nodiscard]] std::size_t host_waits() const { return host_waits_; }

  void* allocate(std::size_t bytes, Memory kind);
  void deallocate(void* memory, std::size_t bytes, Memory kind);

  Stream create_stream();
  static Event create_event();
  void destroy(Stream stream);
  static void destroy(Event event);
  void record(Event event, Stream stream);
  void wait(Stream stream, Event event);
  bool is_done(Event event);
  void synchronize(Event event);

  void enqueue(Stream stream, const Task& task);
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
    enqueue(stream, [=, this] { executor().copy(to, from, bytes); });
  }
  void zero(void* to, std::size_t bytes, Stream stream) {
    enqueue(stream, [=, this] { executor().zero(to, bytes); });
  }
  template <class... Rule, class Kernel>
  void launch(const Kernel& kernel, Stream stream) {
    enqueue(stream, [=, this] { host_.launch<Rule...>(kernel, {}); });
  }

 private:
  struct Queue;

  /// Reached when `queue` has finished `count` operations.
  struct Point {
    Queue* queue = nullptr;
    std::size_t count = 0;
    [[nodiscard]] bool is_reached() const;
  };

  struct Operation {
    Point after;
    Task task;
  };

  struct Queue {
    std::deque<Operation> pending{};
    std::size_t finished = 0;
    std::size_t needed = 0;
  };

  Queue& queue_of(Stream stream);
  static void mark_needed(Point point);
  void run_until(Point point);
  void expose_memory(bool exposed);
  [[nodiscard]] bool is_intact() const;

  HostDevice host_;
  std::mutex mutex_;
  std::mt19937_64 random_;
  bool runs_unneeded_work_;
  std::deque<Queue> queues_{1};  // the first is the default stream
  std::byte* arena_;
  std::size_t arena_used_ = 0;
  std::size_t device_bytes_ = 0;
  std::size_t pinned_bytes_ = 0;
  std::size_t host_waits_ = 0;
};

}  // namespace testing
