#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <exception>
#include <span>
#include <string>
#include <utility>

#include <shardopt/checkpoint/blocks.hpp>
#include <shardopt/device/work_queue.hpp>
#include <shardopt/kernels/cpu/uncached.hpp>

namespace shardopt::detail {

/// Writes bytes one after another, past the page cache. Its buffers take turns, each with a thread that writes it.
/// A file must outlive it, or be finished.
class BlockWriter {
 public:
  /// `largest` is the most bytes that it will write to one file.
  explicit BlockWriter(std::size_t largest)
      : memory_(buffers_for(largest) * kBlocksPerBuffer), workers_(buffers_for(largest)) {}

  /// `start` is aligned.
  void begin(const File& file, std::size_t start) {
    file.set_direct(true);
    file_ = &file;
    start_ = start;
    turn_ = 0;
  }

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (filled_ == 0) worker().finish();
      const std::size_t count = std::min({bytes.size(), kBufferBytes - filled_, kCachedBytes});
      checksums_.add(bytes.first(count));
      kernels::streaming_copy(buffer() + filled_, bytes.data(), count);
      bytes = bytes.subspan(count);
      if ((filled_ += count) == kBufferBytes) send();
    }
  }

  /// Returns the blocks' checksums, end to end.
  std::string finish() {
    const std::size_t end = start_ + turn_ * kBufferBytes + filled_;
    if (filled_ > 0) send();
    for (Worker& each : workers_) each.finish();
    file_->set_direct(false);
    file_->resize(end);  // the last block was written to a whole page
    return checksums_.take();
  }

 private:
  static constexpr std::size_t kMaxBuffers = 8;
  static constexpr std::size_t kBlocksPerBuffer = 4;  // disks are slower with smaller writes
  static constexpr std::size_t kBufferBytes = kBlocksPerBuffer * kBlockBytes;
  static constexpr std::size_t kCachedBytes = kBlockBytes / 8;  // from the checksum until the copy

  struct Worker {
    std::exception_ptr failure;
    WorkQueue queue;

    void finish() {
      queue.drain();
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
    }
  };

  static std::size_t buffers_for(std::size_t bytes) {
    return std::clamp<std::size_t>(divide_up(bytes, kBufferBytes), 1, kMaxBuffers);
  }

  Worker& worker() { return workers_[turn_ % workers_.size()]; }
  [[nodiscard]] std::byte* buffer() const { return memory_.block(turn_ % workers_.size() * kBlocksPerBuffer); }

  void send() {
    const std::span<std::byte> pages(buffer(), round_up(filled_, kFileAlignment));
    std::fill_n(pages.data() + filled_, pages.size() - filled_, std::byte{});
    worker().queue.push([&failure = worker().failure, file = file_, offset = start_ + turn_ * kBufferBytes, pages] {
      try {
        file->write(offset, pages);
      } catch (...) {
        failure = std::current_exception();
      }
    });
    ++turn_;
    filled_ = 0;
  }

  BlockChecksums checksums_;
  const File* file_ = nullptr;
  std::size_t start_ = 0, turn_ = 0, filled_ = 0;
  BlockMemory memory_;
  std::deque<Worker> workers_;  // last, so that they finish first
};

}  // namespace shardopt::detail
