#pragma once

#include <cstdio>
#include <string>

#include <shardopt/core/errors.hpp>

namespace shardopt::detail {

/// Runs `call`, prints its exception to stderr and returns whether it succeeded. This is only for a failure that must
/// not be thrown: one in a destructor, or one in the cleanup around a save, which is itself unaffected.
template <class Call>
bool run_and_log_failure(Words context, const Call& call) noexcept {
  try {
    call();
    return true;
  } catch (...) {
    while_tearing_down([&] {
      std::fprintf(stderr, "shardopt: %s: %s\n", join(context).c_str(), describe_current_exception().c_str());
    });
    return false;
  }
}

}  // namespace shardopt::detail
