#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <mutex>

#include <shardopt/core/setting.hpp>
#include <shardopt/core/sizes.hpp>
#include <shardopt/device/thread_pool.hpp>
#include <shardopt/kernels/cpu/float_mode.hpp>
#include <shardopt/kernels/cpu/loops.hpp>
#include <shardopt/kernels/cpu/uncached.hpp>

namespace shardopt {

/// Runs kernels and copies on the CPU's threads, and returns when they are done.
class CpuExecutor {
 public:
  CpuExecutor(int threads, Isa isa) : isa_(isa), pool_(checked(threads) - 1) {}

  [[nodiscard]] int threads() const { return static_cast<int>(pool_.helpers()) + 1; }
  [[nodiscard]] Isa isa() const { return isa_; }

  void copy(void* to, const void* from, std::size_t bytes) {
    split(bytes, kBytesPerPart, [&](std::size_t begin, std::size_t end) {
      std::memcpy(static_cast<std::byte*>(to) + begin, static_cast<const std::byte*>(from) + begin, end - begin);
    });
  }

  /// For bytes that nobody reads at once. Only a few would still be in the cache by then.
  void copy_for_later(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (bytes <= kBytesPerPart) return copy(to, from, bytes);
    split(bytes, kBytesPerPart,
          [&](std::size_t begin, std::size_t end) { kernels::streaming_copy(to + begin, from + begin, end - begin); });
  }

  void zero(void* to, std::size_t bytes) {
    split(bytes, kBytesPerPart, [&](std::size_t begin, std::size_t end) {
      std::memset(static_cast<std::byte*>(to) + begin, 0, end - begin);
    });
  }

  void run(const kernels::Convert& args) {
    split(args.to.count, kElementsPerPart,
          [&](std::size_t begin, std::size_t end) { kernels::convert_range(isa_, args, begin, end); });
  }

  void run(const kernels::Reduce& args) {
    std::mutex merging;
    split(args.slices.extent, kElementsPerPart, [&](std::size_t begin, std::size_t end) {
      kernels::ExactSum squares{};
      kernels::Reduce part = args;
      part.squares = &squares;
      kernels::reduce_range(isa_, part, begin, end);
      const std::lock_guard lock(merging);
      args.squares->add(squares);
    });
  }

  static void run(const kernels::Tally& args) {
    [[maybe_unused]] const kernels::StandardFloatMode mode;
    for (std::size_t task = 0; task < args.tasks(); ++task) args.run(task);
  }

  template <class Rule>
  void run(const kernels::Decide& args) {
    [[maybe_unused]] const kernels::StandardFloatMode mode;
    kernels::decide_step(args);
    split(args.tensor_count, kTensorsPerPart, [&](std::size_t begin, std::size_t end) {
      for (std::size_t tensor = begin; tensor < end; ++tensor) kernels::decide_tensor<Rule>(args, tensor);
    });
  }

  template <class Rule>
  void run(const kernels::Update& args) {
    split(args.slices.extent, kElementsPerPart,
          [&](std::size_t begin, std::size_t end) { kernels::update_range<Rule>(isa_, args, begin, end); });
  }

 private:
  // Each is some tens of microseconds of work: for less, waking a thread costs more than it saves.
  static constexpr std::size_t kElementsPerPart = 2048 * kGranule;
  static constexpr std::size_t kBytesPerPart = std::size_t{1} << 19;
  static constexpr std::size_t kTensorsPerPart = 4096;

  static std::size_t checked(int threads) {
    Setting{"threads", static_cast<double>(threads), 1, 4097}.check();
    return static_cast<std::size_t>(threads);
  }

  template <class Body>
  void split(std::size_t count, std::size_t per_part, const Body& body) {
    if (count == 0) return;
    const auto run_range = [&](std::size_t begin, std::size_t end) {
      [[maybe_unused]] const kernels::StandardFloatMode mode;
      body(begin, end);
    };
    if (count <= per_part || pool_.helpers() == 0) return run_range(0, count);
    pool_.run(detail::divide_up(count, per_part),
              [&](std::size_t part) { run_range(part * per_part, std::min(count, (part + 1) * per_part)); });
  }

  Isa isa_;
  detail::ThreadPool pool_;
};

}  // namespace shardopt
