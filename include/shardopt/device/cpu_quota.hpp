#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <fstream>
#include <string>

namespace shardopt::detail {

/// The whole CPUs that the quota of one cgroup allows, or INT_MAX if it has none.
inline int read_cgroup_cpu_limit(const std::string& directory) {
  // "No quota" is "max" in version 2, which reads as 0, and -1 in version 1.
  std::int64_t quota = 0, period = 0;
  if (!(std::ifstream(directory + "/cpu.max") >> quota >> period)) {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, INT_MAX)) : INT_MAX;
}

/// The smallest limit of the process's cgroup and its ancestors. `root` is the prefix of /proc and /sys.
inline int read_process_cpu_limit(const std::string& root = "") {
  int limit = INT_MAX;
  std::ifstream cgroups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(cgroups, id, ':') && std::getline(cgroups, controllers, ':') && std::getline(cgroups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount_point = root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // A container may mount its own cgroup as the root, in which case only the last iteration finds a directory.
    for (std::size_t length = path.size(); length != std::string::npos; length = path.rfind('/')) {
      path.resize(length);
      limit = std::min(limit, read_cgroup_cpu_limit(mount_point + path));
    }
  }
  return limit;
}

}  // namespace shardopt::detail
