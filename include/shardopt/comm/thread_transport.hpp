#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <shardopt/comm/communicator.hpp>
#include <shardopt/comm/deadline.hpp>
#include <shardopt/core/setting.hpp>

namespace shardopt {

/// The meeting place of ranks that are threads of one process. It must outlive their communicators.
class ThreadGroup {
 public:
  static constexpr int kMaxRanks = 4096;

  explicit ThreadGroup(int ranks, std::chrono::milliseconds deadline = kDefaultDeadline)
      : deadline_(detail::checked_deadline(deadline)) {
    Setting{"the number of ranks", static_cast<double>(ranks), 1, kMaxRanks + 1}.check();
    seats_.resize(static_cast<std::size_t>(ranks));
  }

  [[nodiscard]] int size() const { return static_cast<int>(seats_.size()); }

  /// Makes every collective that has not begun throw.
  void abort(int rank, std::string_view reason) {
    const std::lock_guard lock(mutex_);
    fail(detail::join({"rank ", rank, " failed: ", reason}));
  }

 private:
  friend class ThreadTransport;

  enum class Presence : std::uint8_t { Expected, Joined, Waiting, Left };

  struct Seat {
    Presence presence = Presence::Expected;
    Announcement announcement{};
    const std::byte* send = nullptr;
  };

  Seat& seat(int rank) { return seats_[static_cast<std::size_t>(rank)]; }

  void join(int rank) {
    const std::lock_guard lock(mutex_);
    if (rank < 0 || rank >= size()) throw UsageError({"there is no rank ", rank, " in a group of ", size()});
    if (seat(rank).presence != Presence::Expected) throw UsageError({"rank ", rank, " has joined this group before"});
    seat(rank).presence = Presence::Joined;
  }

  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    seat(rank).presence = Presence::Left;
    fail(detail::join({"rank ", rank, " has left"}));
  }

  // Once all ranks are here they all succeed, whatever fails next. So none can free what another is reading.
  void open(int rank, const Transfer& transfer) {
    std::unique_lock lock(mutex_);
    const std::uint64_t round = rounds_;
    seat(rank) = {Presence::Waiting, {transfer.label, transfer.bytes}, transfer.send};
    if (failure_.empty() && ++arrived_ == seats_.size()) {
      readers_ = std::exchange(arrived_, 0);
      ++rounds_;
      for (Seat& each : seats_) each.presence = Presence::Joined;
      lock.unlock();
      return announce_change();
    }
    linger(lock);
    if (!changed_.wait_for(lock, deadline_, [&] { return rounds_ != round || !failure_.empty(); })) {
      const auto late = std::find_if(seats_.begin(), seats_.end(),
                                     [](const Seat& each) { return each.presence != Presence::Waiting; });
      fail(detail::missed_deadline(static_cast<int>(late - seats_.begin()), deadline_));
    }
    if (rounds_ == round) throw CommunicationError({failure_});
  }

  // Needs no deadline: every rank is inside a kernel or a copy of bounded size.
  void close() {
    std::unique_lock lock(mutex_);
    if (--readers_ == 0) {
      lock.unlock();
      return announce_change();
    }
    linger(lock);
    changed_.wait(lock, [&] { return readers_ == 0; });
  }

  // Ranks often arrive together, and falling asleep and waking up take longer than a small collective.
  void linger(std::unique_lock<std::mutex>& lock) const {
    const std::uint64_t seen = changes_;
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (changes_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
  }

  void announce_change() {
    ++changes_;
    changed_.notify_all();
  }

  void fail(std::string reason) {
    if (failure_.empty()) failure_ = std::move(reason);
    announce_change();
  }

  std::chrono::milliseconds deadline_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::uint64_t> changes_ = 0;
  std::vector<Seat> seats_;
  std::size_t arrived_ = 0;
  std::size_t readers_ = 0;
  std::uint64_t rounds_ = 0;
  std::string failure_;
};

/// One rank's end of a ThreadGroup. Ranks read each other's buffers in place.
class ThreadTransport {
 public:
  ThreadTransport(ThreadGroup& group, int rank) : group_(nullptr, Leave{rank}) {
    group.join(rank);
    group_.reset(&group);
  }

  [[nodiscard]] int rank() const { return group_.get_deleter().rank; }
  [[nodiscard]] int size() const { return group_->size(); }

  void fetch(const Transfer& transfer, std::size_t stride, std::span<const std::byte*> pieces) {
    group_->open(rank(), transfer);
    try {
      for (int peer = 0; peer < size(); ++peer) {
        const ThreadGroup::Seat& theirs = group_->seat(peer);
        group_->seat(rank()).announcement.check_same(rank(), peer, theirs.announcement);
        pieces[static_cast<std::size_t>(peer)] = theirs.send + static_cast<std::size_t>(rank()) * stride;
      }
    } catch (...) {
      release();
      throw;
    }
  }

  void release() { group_->close(); }
  void abort(std::string_view reason) { group_->abort(rank(), reason); }

 private:
  struct Leave {
    int rank;
    void operator()(ThreadGroup* group) const { group->leave(rank); }
  };

  std::unique_ptr<ThreadGroup, Leave> group_;
};

}  // namespace shardopt
