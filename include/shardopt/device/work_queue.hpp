#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <shardopt/device/task.hpp>

namespace shardopt::detail {

/// A host stream: tasks run one at a time, in order, in the background.
///
/// A thread that waits for a task runs the queue itself if the worker is not doing so, which saves two wake-ups
/// whenever there was nothing to overlap.
class WorkQueue {
 public:
  WorkQueue() : worker_([this] { work(); }) {}
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  ~WorkQueue() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    has_work_.notify_one();
    worker_.join();
  }

  /// Everything that a queue had been given at some time. With no queue, it is always reached.
  struct Mark {
    std::shared_ptr<WorkQueue> queue{};
    std::uint64_t ticket = 0;

    [[nodiscard]] bool is_reached() const { return queue == nullptr || queue->has_finished(ticket); }
    void wait() const {
      if (queue != nullptr) queue->wait_for(ticket);
    }
  };

  void push(const Task& task) { push(task, Mark{nullptr, 0}); }

  void push(const Task& task, Mark after) {
    std::unique_lock lock(mutex_);
    while (pushed_ - finished_ == kCapacity) run_until(lock, finished_ + kCapacity / 2);
    entries_[pushed_++ % kCapacity] = {task, std::move(after)};
    lock.unlock();
    has_work_.notify_one();
  }

  /// Stands for everything pushed so far.
  [[nodiscard]] std::uint64_t ticket() const {
    const std::lock_guard lock(mutex_);
    return pushed_;
  }

  [[nodiscard]] bool has_finished(std::uint64_t ticket) const {
    const std::lock_guard lock(mutex_);
    return finished_ >= ticket;
  }

  void wait_for(std::uint64_t ticket) {
    std::unique_lock lock(mutex_);
    run_until(lock, ticket);
  }

  void drain() { wait_for(ticket()); }

 private:
  static constexpr std::size_t kCapacity = 1024;
  static constexpr std::uint64_t kNobodyWaits = UINT64_MAX;

  struct Entry {
    Task task;
    Mark after;
  };

  void run_until(std::unique_lock<std::mutex>& lock, std::uint64_t ticket) {
    while (finished_ < ticket) {
      if (!running_) {
        run_next(lock);
        continue;
      }
      earliest_awaited_ = std::min(earliest_awaited_, ticket);
      progressed_.wait(lock);
    }
    if (!running_ && finished_ < pushed_) has_work_.notify_one();
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    Entry& entry = entries_[finished_ % kCapacity];
    running_ = true;
    lock.unlock();
    std::exchange(entry.after, Mark{nullptr, 0}).wait();
    entry.task();
    lock.lock();
    running_ = false;
    if (++finished_ < earliest_awaited_) return;
    earliest_awaited_ = kNobodyWaits;
    progressed_.notify_all();
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (!stopping_ || finished_ < pushed_) {
      if (running_ || finished_ == pushed_) {
        has_work_.wait(lock);
      } else {
        run_next(lock);
      }
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable progressed_;
  std::vector<Entry> entries_ = std::vector<Entry>(kCapacity);
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t earliest_awaited_ = kNobodyWaits;
  bool running_ = false;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace shardopt::detail
