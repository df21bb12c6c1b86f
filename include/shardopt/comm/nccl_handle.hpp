#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string_view>

#include <nccl.h>

#include <shardopt/comm/deadline.hpp>
#include <shardopt/comm/failure_latch.hpp>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "shardopt: NcclCommunicator needs NCCL 2.27 or later");

// Weak, so that a program also links and loads with an NCCL before 2.28.7, which lacks it.
// NOLINTNEXTLINE(readability-redundant-declaration)
extern "C" __attribute__((weak)) ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

namespace shardopt::detail {

inline void check_nccl(ncclResult_t result) {
  if (result == ncclSuccess) return;
  const std::string_view details = ncclGetLastError(nullptr);
  throw CommunicationError({"NCCL reports: ", ncclGetErrorString(result), details.empty() ? "" : ": ", details});
}

/// Of the library that the process has loaded, which may be another program's copy. Throws if that is too old.
inline int get_nccl_version() {
  int version = 0;
  check_nccl(ncclGetVersion(&version));
  if (version >= NCCL_VERSION(2, 27, 0)) return version;
  throw ConfigError({"this process has loaded NCCL ", version / 10000, ".", version / 100 % 100, ".", version % 100,
                     ", but NcclCommunicator needs 2.27 or later"});
}

/// An ncclComm_t, owned or borrowed. It lets one thread at a time into NCCL, and none after a failure.
class NcclHandle {
 public:
  NcclHandle(ncclComm_t borrowed, std::chrono::milliseconds deadline)
      : deadline_(checked_deadline(deadline)), comm_(borrowed) {
    if (borrowed == nullptr) throw UsageError({"the NCCL communicator is null"});
    settle(ncclInProgress);  // the user's own set-up may be under way
    check_nccl(ncclCommUserRank(comm_, &rank_));
    check_nccl(ncclCommCount(comm_, &size_));
    check_nccl(ncclCommCuDevice(comm_, &device_));
  }

  /// `device` must be current. The communicator is non-blocking, since only then is it safe to abort.
  NcclHandle(const ncclUniqueId& id, int rank, int size, int device, std::chrono::milliseconds deadline)
      : deadline_(checked_deadline(deadline)), rank_(rank), size_(size), device_(device), is_owned_(true) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call({.purpose = Purpose::Setup},
         [&](ncclComm_t /*none yet*/) { return ncclCommInitRankConfig(&comm_, size, id, rank, &config); });
    latch_.poll();
  }

  NcclHandle(const NcclHandle&) = delete;
  NcclHandle& operator=(const NcclHandle&) = delete;

  ~NcclHandle() {
    if (!is_owned_) return;
    if (call({.purpose = Purpose::Closing}, ncclCommFinalize))
      while_tearing_down([&] { check_nccl(ncclCommDestroy(comm_)); });
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] std::chrono::milliseconds deadline() const { return deadline_; }
  [[nodiscard]] const FailureLatch& latch() const { return latch_; }

  /// `flag`, unless it is null, is set before any collective is stopped.
  void set_abort_flag(bool* flag) {
    const std::lock_guard lock(mutex_);
    abort_flag_ = flag;
  }

  /// Runs `nccl_call(comm)` and sees it through, so that its work is on the stream. False after any failure.
  template <class Call>
  bool call(const Label& label, const Call& nccl_call) noexcept {
    try {
      const std::lock_guard lock(mutex_);
      if (latch_.has_failed()) return false;
      settle(nccl_call(comm_));
      return true;
    } catch (...) {
      fail_in(label, describe_current_exception());
      return false;
    }
  }

  /// Fails the communicator if NCCL has found an error in the background.
  void inspect(const Label& label) noexcept { call(label, state_of); }

  void fail_in(const Label& label, std::string_view cause) {
    if (latch_.fail_in(label, rank_, cause)) stop();
  }
  void abort(std::string_view reason) {
    if (latch_.fail_by_abort(rank_, reason)) stop();
  }

 private:
  static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm, &state));
    return state;
  }

  void settle(ncclResult_t result) const {
    for (const Backoff backoff; result == ncclInProgress; result = state_of(comm_)) {
      latch_.poll();
      if (backoff.pause() > deadline_) throw CommunicationError({missed_deadline(deadline_)});
    }
    check_nccl(result);
  }

  // Ends the kernels that wait for other ranks. Revoking leaves the user's handle valid, and aborting frees it.
  void stop() {
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    if (abort_flag_ != nullptr) std::atomic_ref(*abort_flag_).store(true);
    while_tearing_down([&] {
      if (is_owned_ || !can_revoke_) return check_nccl(ncclCommAbort(comm_));
      ncclResult_t result = ncclCommRevoke(comm_, 0);
      for (const Backoff backoff; result == ncclInProgress && backoff.pause() < deadline_;) result = state_of(comm_);
      check_nccl(result);
    });
  }

  std::chrono::milliseconds deadline_;
  ncclComm_t comm_ = nullptr;
  int rank_ = 0;
  int size_ = 0;
  int device_ = 0;
  bool is_owned_ = false;
  bool can_revoke_ = get_nccl_version() >= NCCL_VERSION(2, 28, 7) && &ncclCommRevoke != nullptr;
  bool* abort_flag_ = nullptr;
  std::mutex mutex_;
  FailureLatch latch_;
};

}  // namespace shardopt::detail
