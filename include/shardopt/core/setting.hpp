#pragma once

#include <limits>
#include <string_view>

#include <shardopt/core/errors.hpp>
#include <shardopt/core/formats.hpp>

namespace shardopt {

/// A named number and the values it may take. One list of these serves to check options, and to compare them
/// between ranks.
struct Setting {
  static constexpr double kUnbounded = std::numeric_limits<float>::max();
  static constexpr double kPositive = std::numeric_limits<float>::min();

  std::string_view name;
  double value = 0;
  double at_least = 0;
  double below = kUnbounded;

  [[nodiscard]] bool is_valid() const { return detail::is_finite(value) && value >= at_least && value < below; }

  /// Throws `Failure` if the value is out of range. `owner` starts the message.
  template <class Failure = ConfigError>
  void check(std::string_view owner = "") const {
    if (is_valid()) return;
    const std::string start = detail::join({owner, name, " is ", value, ", but must be "});
    const bool is_too_large = below == kUnbounded && detail::is_finite(value) && value >= kUnbounded;
    if (is_too_large || (at_least == kPositive && value > 0 && value < kPositive))
      throw Failure({start, "within fp32's range, whose magnitudes go from ", kPositive, " to ", kUnbounded});
    const std::string lower = at_least == kPositive ? "above 0" : detail::join({"at least ", at_least});
    const std::string upper = below == kUnbounded ? "finite" : detail::join({"below ", below});
    throw Failure({start, lower, " and ", upper});
  }
};

}  // namespace shardopt
