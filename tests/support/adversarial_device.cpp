#include "adversarial_device.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include <sys/mman.h>

namespace testing {
namespace {

constexpr std::size_t kArenaBytes = std::size_t{1} << 28;
constexpr int kNanByte = 0xFF;  // NaN in every format

}  // namespace

AdversarialDevice::AdversarialDevice(const Options& options, int neighbours)
    : host_(options.host, neighbours),
      random_(options.seed),
      runs_unneeded_work_(options.seed % 2 == 1),
      arena_(static_cast<std::byte*>(
          mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (arena_ == MAP_FAILED) throw std::bad_alloc();
}

AdversarialDevice::~AdversarialDevice() {
  for (Queue& queue : queues_) run_until({&queue, queue.finished + queue.pending.size()});
  expose_memory(true);
  if (!is_intact() || device_bytes_ + pinned_bytes_ > 0) {
    std::fputs("adversarial device: memory was leaked, or written out of bounds or after it was freed\n", stderr);
    std::abort();
  }
  munmap(arena_, kArenaBytes);
}

bool AdversarialDevice::is_intact() const {
  return arena_used_ == 0 ||
         (arena_[0] == std::byte{kNanByte} && std::memcmp(arena_, arena_ + 1, arena_used_ - 1) == 0);
}

void AdversarialDevice::expose_memory(bool exposed) {
  mprotect(arena_, arena_used_, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void* AdversarialDevice::allocate(std::size_t bytes, Memory kind) {
  const std::lock_guard lock(mutex_);
  if (kind == Memory::Pinned) {
    void* memory = host_.allocate(bytes, kind);
    pinned_bytes_ += bytes;
    return std::memset(memory, kNanByte, bytes);
  }
  const std::size_t with_guard = detail::round_up(bytes, kAlignment) + kAlignment;
  if (with_guard > kArenaBytes - arena_used_) throw std::bad_alloc();
  std::byte* memory = arena_ + std::exchange(arena_used_, arena_used_ + with_guard);
  expose_memory(true);
  std::memset(memory, kNanByte, with_guard);
  expose_memory(false);
  device_bytes_ += bytes;
  return memory;
}

void AdversarialDevice::deallocate(void* memory, std::size_t bytes, Memory kind) {
  const std::lock_guard lock(mutex_);
  expose_memory(true);
  std::memset(memory, kNanByte, bytes);
  expose_memory(false);
  (kind == Memory::Pinned ? pinned_bytes_ : device_bytes_) -= bytes;
  if (kind == Memory::Pinned) host_.deallocate(memory, bytes, kind);
}

Stream AdversarialDevice::create_stream() {
  const std::lock_guard lock(mutex_);
  return {&queues_.emplace_back()};
}

void AdversarialDevice::destroy(Stream stream) {
  const std::lock_guard lock(mutex_);
  Queue& queue = queue_of(stream);
  run_until({&queue, queue.finished + queue.pending.size()});
}

Event AdversarialDevice::create_event() { return {new Point}; }
void AdversarialDevice::destroy(Event event) { delete static_cast<Point*>(event.handle); }

void AdversarialDevice::record(Event event, Stream stream) {
  const std::lock_guard lock(mutex_);
  Queue& queue = queue_of(stream);
  *static_cast<Point*>(event.handle) = {&queue, queue.finished + queue.pending.size()};
}

void AdversarialDevice::wait(Stream stream, Event event) {
  const std::lock_guard lock(mutex_);
  queue_of(stream).pending.push_back({.after = *static_cast<Point*>(event.handle), .task = [] {}});
}

bool AdversarialDevice::is_done(Event event) {
  const std::lock_guard lock(mutex_);
  return static_cast<Point*>(event.handle)->is_reached();
}

void AdversarialDevice::synchronize(Event event) {
  const std::lock_guard lock(mutex_);
  ++host_waits_;
  run_until(*static_cast<Point*>(event.handle));
}

void AdversarialDevice::enqueue(Stream stream, const Task& task) {
  const std::lock_guard lock(mutex_);
  queue_of(stream).pending.push_back({.after = {}, .task = task});
}

bool AdversarialDevice::Point::is_reached() const { return queue == nullptr || queue->finished >= count; }

AdversarialDevice::Queue& AdversarialDevice::queue_of(Stream stream) {
  return stream == Stream{} ? queues_.front() : *static_cast<Queue*>(stream.handle);
}

void AdversarialDevice::mark_needed(Point point) {
  for (std::vector<Point> open{point}; !open.empty();) {
    const auto [queue, count] = open.back();
    open.pop_back();
    if (queue == nullptr) continue;
    for (queue->needed = std::max(queue->needed, queue->finished); queue->needed < count; ++queue->needed) {
      open.push_back(queue->pending[queue->needed - queue->finished].after);
    }
  }
}

void AdversarialDevice::run_until(Point point) {
  if (point.is_reached()) return;
  mark_needed(point);
  expose_memory(true);
  while (!point.is_reached()) {
    // Long runs on one stream let it get far ahead of the others.
    Queue& queue = queues_[random_() % queues_.size()];
    for (std::uint64_t burst = 1 + random_() % 32; burst > 0; --burst) {
      const bool is_allowed = runs_unneeded_work_ || queue.finished < queue.needed;
      if (!is_allowed || queue.pending.empty() || !queue.pending.front().after.is_reached()) break;
      queue.pending.front().task();
      queue.pending.pop_front();
      ++queue.finished;
    }
  }
  expose_memory(false);
}

}  // namespace testing
