#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cstddef>
#include <thread>
#include <vector>

#include <sched.h>
#include <unistd.h>

#include <shardopt/device/cpu_quota.hpp>

namespace shardopt::detail {

using CpuMask = std::bitset<1024>;

/// The processors on which the calling thread, and any thread that it starts, may run.
inline CpuMask allowed_cpus() {
  CpuMask mask;
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) {
    for (std::size_t cpu = 0; cpu < mask.size(); ++cpu) mask[cpu] = CPU_ISSET(cpu, &set);
    return mask;
  }

  for (std::size_t cpu = 0; cpu < std::min<std::size_t>(std::thread::hardware_concurrency(), mask.size()); ++cpu) {
    mask[cpu] = true;
  }
  return mask;
}

/// Where a rank runs.
struct Whereabouts {
  std::array<char, 256> host{};
  CpuMask cpus = allowed_cpus();

  static Whereabouts of_this_thread() {
    Whereabouts here;
    if (gethostname(here.host.data(), here.host.size() - 1) != 0) here.host = {};
    return here;
  }

  /// The number of ranks, this one included, that may run on a processor of this one's.
  [[nodiscard]] int count_neighbours(const std::vector<Whereabouts>& all) const {
    return static_cast<int>(std::count_if(all.begin(), all.end(), [&](const Whereabouts& other) {
      return other.host == host && (other.cpus & cpus).any();
    }));
  }
};

/// A fair number of threads for one of `ranks` ranks that run on the same processors. A cgroup quota limits CPU time
/// without changing the affinity mask, so it is a second bound.
inline int fair_thread_count(int ranks, int cpu_limit = read_process_cpu_limit()) {
  return std::max(1, std::min(static_cast<int>(allowed_cpus().count()), cpu_limit) / ranks);
}

}  // namespace shardopt::detail
