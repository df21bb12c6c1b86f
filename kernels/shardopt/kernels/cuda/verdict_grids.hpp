#pragma once

#include <cstddef>

#include <shardopt/core/sizes.hpp>
#include <shardopt/kernels/cuda/grid.hpp>
#include <shardopt/kernels/verdict.hpp>

namespace shardopt::kernels {

/// A thread for each of `Tasks::count(args)` independent tasks.
template <class Arguments, class Tasks>
struct TaskGrid {
  using Shared = NothingShared;
  static constexpr unsigned kBlockThreads = 256;

  Arguments args;

  [[nodiscard]] std::size_t blocks() const { return detail::divide_up(Tasks::count(args), kBlockThreads); }

  template <class Block>
  SHARDOPT_HOST_DEVICE void run(const Block& block, Shared& /*shared*/) const {
    block.each_thread([&](unsigned thread) {
      const std::size_t task = block.index() * kBlockThreads + thread;
      if (task < Tasks::count(args)) Tasks::run(args, task);
    });
  }
};

struct TallyTasks {
  SHARDOPT_HOST_DEVICE static std::size_t count(const Tally& args) { return args.tasks(); }
  SHARDOPT_HOST_DEVICE static void run(const Tally& args, std::size_t task) { args.run(task); }
};

struct DecideStepTask {
  SHARDOPT_HOST_DEVICE static std::size_t count(const Decide& /*args*/) { return 1; }
  SHARDOPT_HOST_DEVICE static void run(const Decide& args, std::size_t /*task*/) { decide_step(args); }
};

template <class Rule>
struct DecideTensorTasks {
  SHARDOPT_HOST_DEVICE static std::size_t count(const Decide& args) { return args.tensor_count; }
  SHARDOPT_HOST_DEVICE static void run(const Decide& args, std::size_t tensor) { decide_tensor<Rule>(args, tensor); }
};

using TallyGrid = TaskGrid<Tally, TallyTasks>;
using DecideStepGrid = TaskGrid<Decide, DecideStepTask>;
template <class Rule>
using DecideTensorsGrid = TaskGrid<Decide, DecideTensorTasks<Rule>>;

}  // namespace shardopt::kernels
