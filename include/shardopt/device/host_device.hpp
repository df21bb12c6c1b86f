#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>

#include <shardopt/device/affinity.hpp>
#include <shardopt/device/cpu_executor.hpp>
#include <shardopt/device/device.hpp>
#include <shardopt/device/host_memory.hpp>
#include <shardopt/device/task.hpp>
#include <shardopt/device/work_queue.hpp>

namespace shardopt {

struct HostOptions {
  std::optional<int> threads{};  ///< for each kernel; unset shares the affinity mask among the ranks that have it
  std::optional<Isa> isa{};      ///< unset picks the best that the processor has
  std::pmr::memory_resource* allocator = nullptr;  ///< borrowed; null uses one that asks for huge pages
};

/// The CPU as a Device. The default stream is the calling thread, so waiting on it blocks; each created stream is a
/// background thread.
class HostDevice {
 public:
  using Options = HostOptions;

  /// Kernels can read any memory of the process, such as another rank's.
  static constexpr bool kReadsHostMemory = true;

  /// `neighbours` is the number of ranks, this one included, that run on the same processors.
  explicit HostDevice(const Options& options = {}, int neighbours = 1)
      : allocator_(options.allocator != nullptr ? options.allocator : &default_allocator_),
        executor_(options.threads.value_or(detail::fair_thread_count(neighbours)),
                  CpuFeatures::detect().choose(options.isa)) {}

  [[nodiscard]] int threads() const { return executor_.threads(); }
  [[nodiscard]] Isa isa() const { return executor_.isa(); }
  [[nodiscard]] CpuExecutor& executor() { return executor_; }

  void* allocate(std::size_t bytes, Memory /*kind*/) { return allocator_->allocate(bytes, kAlignment); }
  void deallocate(void* memory, std::size_t bytes, Memory /*kind*/) {
    allocator_->deallocate(memory, bytes, kAlignment);
  }

  static Stream create_stream() { return {new Queue(std::make_shared<detail::WorkQueue>())}; }
  static Event create_event() { return {new Mark}; }
  static void destroy(Stream stream) {
    queue_of(stream)->drain();
    delete &queue_of(stream);
  }
  static void destroy(Event event) { delete &mark_of(event); }

  static void record(Event event, Stream stream) {
    mark_of(event) = stream == Stream{} ? Mark{} : Mark{queue_of(stream), queue_of(stream)->ticket()};
  }
  static void wait(Stream stream, Event event) {
    if (stream == Stream{}) return synchronize(event);
    const Mark& mark = mark_of(event);
    if (mark.queue != queue_of(stream) && !mark.is_reached()) queue_of(stream)->push([] {}, mark);
  }
  static bool is_done(Event event) { return mark_of(event).is_reached(); }
  static void synchronize(Event event) { mark_of(event).wait(); }

  static void enqueue(Stream stream, const Task& task) {
    if (stream == Stream{}) return task();
    queue_of(stream)->push(task);
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
    enqueue(stream, [=, this] { executor_.copy(to, from, bytes); });
  }
  void zero(void* to, std::size_t bytes, Stream stream) {
    enqueue(stream, [=, this] { executor_.zero(to, bytes); });
  }
  template <class Kernel>
  void launch(const Kernel& kernel, Stream stream) {
    enqueue(stream, [=, this] { executor_.run(kernel); });
  }
  template <class Rule, class Kernel>
  requires(!std::same_as<Rule, Kernel>) void launch(const Kernel& kernel, Stream stream) {
    enqueue(stream, [=, this] { executor_.run<Rule>(kernel); });
  }

 private:
  using Queue = std::shared_ptr<detail::WorkQueue>;

  using Mark = detail::WorkQueue::Mark;

  static Queue& queue_of(Stream stream) { return *static_cast<Queue*>(stream.handle); }
  static Mark& mark_of(Event event) { return *static_cast<Mark*>(event.handle); }

  detail::HugePageResource default_allocator_;
  std::pmr::memory_resource* allocator_;
  CpuExecutor executor_;
};

}  // namespace shardopt
