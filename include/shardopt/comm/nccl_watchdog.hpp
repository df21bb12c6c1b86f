#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include <shardopt/comm/nccl_handle.hpp>
#include <shardopt/device/cuda_device.hpp>
#include <shardopt/device/owned.hpp>

namespace shardopt::detail {

/// Fails the communicator when NCCL reports an error, or a collective has run for longer than the deadline.
///
/// It has a thread, because the host may be anywhere when a peer dies: in the user's own cudaStreamSynchronize, say,
/// which returns only once the collective has been aborted.
class NcclWatchdog {
 public:
  NcclWatchdog(NcclHandle& handle, const CudaDevice& device) : handle_(handle), device_(device) {
    for (std::size_t index = 0; index < kCapacity; ++index) ring_.emplace_back(device);
    thread_ = std::thread([this] { patrol(); });
  }
  NcclWatchdog(const NcclWatchdog&) = delete;
  NcclWatchdog& operator=(const NcclWatchdog&) = delete;

  ~NcclWatchdog() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    thread_.join();
  }

  /// Makes an NCCL call that enqueues a collective on `stream`, and watches that.
  template <class Call>
  void run(const Label& label, Stream stream, const Call& nccl_call) {
    Collective* const collective = free_entry();
    if (collective == nullptr) return;
    device_.record(collective->started, stream);
    if (!handle_.call(label, nccl_call)) return;
    device_.record(collective->ended, stream);
    const std::lock_guard lock(mutex_);
    collective->label = label;
    collective->running_since.reset();
    ++enqueued_;
  }

  void inspect() noexcept {
    const std::lock_guard lock(mutex_);
    if (ended_ == enqueued_ || handle_.latch().has_failed()) return;
    Label label = at(ended_).label;
    try {
      // NCCL is asked first, since a CUDA call may be held up by the very collective that has failed.
      handle_.inspect(label);
      while (ended_ < enqueued_ && device_.is_done(at(ended_).ended)) ++ended_;
      if (ended_ == enqueued_) return;
      label = at(ended_).label;
      check_deadline(at(ended_));
    } catch (...) {
      handle_.fail_in(label, describe_current_exception());
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::size_t kCapacity = 512;  // about as far as CUDA lets the host run ahead
  static constexpr std::chrono::milliseconds kPeriod{20};

  struct Collective {
    explicit Collective(const CudaDevice& device)
        : started(device, device.create_event()), ended(device, device.create_event()) {}

    Owned<Event, const CudaDevice> started, ended;
    Label label;
    std::optional<Clock::time_point> running_since;  // so that waiting for this rank's own work does not count
  };

  Collective& at(std::uint64_t serial) { return ring_[serial % kCapacity]; }

  // Null after a failure.
  Collective* free_entry() {
    for (const Backoff backoff; !handle_.latch().has_failed(); backoff.pause()) {
      if (const std::lock_guard lock(mutex_); enqueued_ - ended_ < kCapacity) return &at(enqueued_);
      inspect();
    }
    return nullptr;
  }

  void check_deadline(Collective& oldest) const {
    if (!oldest.running_since && device_.is_done(oldest.started)) oldest.running_since = Clock::now();
    if (oldest.running_since && Clock::now() - *oldest.running_since > handle_.deadline()) {
      throw CommunicationError({missed_deadline(handle_.deadline())});
    }
  }

  void patrol() {
    try {
      CudaDevice::check(cudaSetDevice(device_.index()), "cudaSetDevice");  // or this thread would start device 0
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // or a query would end the user's graph capture
      CudaDevice::check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
    } catch (const DeviceError& error) {
      handle_.fail_in({.purpose = Purpose::Setup}, error.cause());
    }
    while (rest()) inspect();
  }

  bool rest() {
    std::unique_lock lock(mutex_);
    return !stop_.wait_for(lock, kPeriod, [&] { return stopping_; });
  }

  NcclHandle& handle_;
  const CudaDevice& device_;
  std::deque<Collective> ring_;
  std::mutex mutex_;
  std::condition_variable stop_;
  std::uint64_t enqueued_ = 0;
  std::uint64_t ended_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardopt::detail
