#pragma once

#include <optional>
#include <vector>

#include <shardopt/kernels/cpu/isa.hpp>
#include <shardopt/kernels/verdict.hpp>

struct SmallRun {
  std::vector<float> masters{};
  std::vector<shardopt::Outcome> outcomes{};
};

// Four steps on two ranks, the third with a NaN in it, from one source built with different flags.
SmallRun run_avx2(std::optional<shardopt::Isa> isa);
SmallRun run_plain(std::optional<shardopt::Isa> isa);
SmallRun run_native(std::optional<shardopt::Isa> isa);
SmallRun run_fast_math(std::optional<shardopt::Isa> isa);
