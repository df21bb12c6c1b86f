#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <map>
#include <memory_resource>
#include <string>
#include <thread>
#include <vector>

#include <nlohmann/json.hpp>

#include <shardopt/core/file.hpp>
#include <shardopt/device/host_memory.hpp>

#include "timing.hpp"

namespace bench {

/// Direct I/O of whole files, through buffers that the processor never touches. Each call returns its milliseconds.
class BareDisk {
 public:
  using Path = std::filesystem::path;
  static constexpr std::array<std::size_t, 3> kDepths{1, 4, 16};

  double read(const std::vector<Path>& paths, std::size_t depth) {
    double total = 0;
    for (const Path& path : paths) total += sweep(open(path), depth, {.reads = true});
    return total;
  }

  double read_and_rewrite(const Path& path, std::size_t depth) {
    return sweep(open(path), depth, {.reads = true, .writes = true});
  }

  /// Into fresh space, and until it is durable.
  double write(const Path& folder, std::size_t bytes, std::size_t depth) {
    std::ranges::fill(buffers_, std::byte{1});  // a disk may skip zeros
    const File file = shardopt::detail::create_unnamed_file(folder, bytes);
    return sweep(file, depth, {.writes = true}) + milliseconds_of([&] { file.sync(); });
  }

 private:
  using File = shardopt::detail::File;
  static constexpr std::size_t kMaxChunk = std::size_t{8} << 20, kRoom = 8 * kMaxChunk, kPage = 4096;

  struct Transfers {
    bool reads = false, writes = false;
  };

  static File open(const Path& path) {
    File file(::open(path.c_str(), O_RDWR | O_CLOEXEC), path, "open");
    file.set_direct(true);
    return file;
  }

  double sweep(const File& file, std::size_t depth, Transfers transfers) {
    const std::size_t bytes = static_cast<std::size_t>(lseek(file.descriptor(), 0, SEEK_END)) / kPage * kPage;
    const std::size_t step = std::min(kMaxChunk, kRoom / depth);
    std::atomic<std::size_t> next = 0;
    const auto work = [&](std::byte* buffer) {
      for (std::size_t offset = 0; (offset = next.fetch_add(step)) < bytes;) {
        const std::span chunk(buffer, std::min(step, bytes - offset));
        if (transfers.reads) file.read(offset, chunk);
        if (transfers.writes) file.write(offset, chunk);
      }
    };
    return milliseconds_of([&] {
      std::vector<std::jthread> workers;
      while (workers.size() < depth) workers.emplace_back(work, &buffers_[workers.size() * step]);
    });
  }

  shardopt::detail::HugePageResource pages_;
  std::pmr::vector<std::byte> buffers_{kRoom, &pages_};
};

/// Our times beside the bare disk's, in rounds. A disk's speed drifts, so only times of one round are compared.
struct DiskRace {
  std::vector<double> ours;
  std::map<std::size_t, std::vector<double>> bare;  ///< by depth

  template <class Sweep>
  void time_bare(const Sweep& sweep) {
    // Each depth takes its turn next to our run.
    auto depths = BareDisk::kDepths;
    std::rotate(depths.data(), &depths[bare[depths[0]].size() % depths.size()], depths.data() + depths.size());
    for (const std::size_t depth : depths) bare[depth].push_back(sweep(depth));
  }

  /// Against the depth with the best median: the fastest single sweep would only be a burst into the disk's own cache.
  [[nodiscard]] nlohmann::ordered_json result() const {
    const auto& [depth, limits] = *std::ranges::min_element(bare, {}, [](const auto& at) { return median(at.second); });
    std::vector<double> shares(ours.size());
    std::ranges::transform(limits, ours, shares.begin(), std::divides{});
    return {{"ms", median(ours)},
            {"disk_ms", median(limits)},
            {"depth", depth},
            {"share", median(shares)},
            {"shares", shares}};
  }
};

}  // namespace bench
