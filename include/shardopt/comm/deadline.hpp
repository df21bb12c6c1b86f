#pragma once

#include <chrono>
#include <string>
#include <thread>

#include <shardopt/core/setting.hpp>

namespace shardopt {

/// How long a rank waits for the others by default. Long enough for one of them to evaluate or write a file.
inline constexpr std::chrono::milliseconds kDefaultDeadline = std::chrono::minutes(10);

namespace detail {

inline std::chrono::milliseconds checked_deadline(std::chrono::milliseconds deadline) {
  // Far longer ones would overflow a clock that counts nanoseconds.
  Setting{"the deadline in milliseconds", static_cast<double>(deadline.count()), 1, 1e12}.check();
  return deadline;
}

inline std::string missed_deadline(int rank, std::chrono::milliseconds deadline) {
  return join({"rank ", rank, " did not arrive within ", deadline.count(), " ms"});
}

inline std::string missed_deadline(std::chrono::milliseconds deadline) {
  return join({"not all ranks arrived within ", deadline.count(), " ms"});
}

/// Paces a loop that polls: eagerly at first, and then with naps that leave the core to compute.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kEagerFor{2000};

  /// Returns how long the loop has run.
  Clock::duration pause() const {  // NOLINT(modernize-use-nodiscard)
    const Clock::duration waited = Clock::now() - start_;
    if (waited < kEagerFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
    return waited;
  }

 private:
  static constexpr std::chrono::microseconds kNap{50};

  Clock::time_point start_ = Clock::now();
};

}  // namespace detail
}  // namespace shardopt
