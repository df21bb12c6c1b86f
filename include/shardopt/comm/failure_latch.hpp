#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <string_view>
#include <utility>

#include <shardopt/comm/label.hpp>
#include <shardopt/core/errors.hpp>

namespace shardopt::detail {

/// Keeps a communicator's first failure. Any thread may call it. Each `fail` says whether this was the first.
class FailureLatch {
 public:
  [[nodiscard]] bool has_failed() const { return failed_; }

  void poll() const {
    if (failed_) std::rethrow_exception(failure_);
  }

  bool fail(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    if (failed_) return false;
    failure_ = std::move(failure);
    failed_ = true;
    return true;
  }

  bool fail_in(const Label& label, int rank, std::string_view cause) {
    return fail(std::make_exception_ptr(CommunicationError({to_string(label), " failed on rank ", rank, ": ", cause})));
  }

  bool fail_by_abort(int rank, std::string_view reason) {
    return fail(std::make_exception_ptr(CommunicationError({"rank ", rank, " aborted: ", reason})));
  }

 private:
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
};

}  // namespace shardopt::detail
