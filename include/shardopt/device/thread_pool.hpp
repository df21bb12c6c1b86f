#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace shardopt::detail {

/// Spreads the parts of a loop over the calling thread and some helpers.
class ThreadPool {
 public:
  explicit ThreadPool(std::size_t helpers) {
    try {
      for (std::size_t index = 0; index < helpers; ++index) helpers_.emplace_back([this] { help(); });
    } catch (...) {
      stop();
      throw;
    }
  }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  [[nodiscard]] std::size_t helpers() const { return helpers_.size(); }

  /// Calls `body(part)` for each part below `parts`. While the helpers serve one caller, another works alone.
  template <class Body>
  void run(std::size_t parts, const Body& body) {
    Job job{.parts = parts, .body = &body, .invoke = [](const void* erased, std::size_t part) {
              (*static_cast<const Body*>(erased))(part);
            }};
    run(job);
  }

 private:
  struct Job {
    std::size_t parts;
    const void* body;
    void (*invoke)(const void*, std::size_t);
    // Parts are claimed one by one, so a helper that wakes late, or never, holds nobody up.
    std::atomic<std::size_t> next{0};
    std::size_t helpers_inside = 0;

    void work() {
      for (std::size_t part = next++; part < parts; part = next++) invoke(body, part);
    }
  };

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    const bool is_shared = job_ == nullptr;
    if (is_shared) {
      job_ = &job;
      ++jobs_posted_;
      posted_.notify_all();
    }
    lock.unlock();
    job.work();
    if (!is_shared) return;
    lock.lock();
    job_ = nullptr;
    left_.wait(lock, [&] { return job.helpers_inside == 0; });
  }

  void help() {
    std::unique_lock lock(mutex_);
    for (std::uint64_t seen = 0;;) {
      posted_.wait(lock, [&] { return stopping_ || (job_ != nullptr && jobs_posted_ != seen); });
      if (stopping_) return;
      seen = jobs_posted_;
      Job& job = *job_;
      ++job.helpers_inside;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers_inside == 0) left_.notify_all();
    }
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  Job* job_ = nullptr;
  std::uint64_t jobs_posted_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace shardopt::detail
