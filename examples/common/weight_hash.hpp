#pragma once

#include <cstdint>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <shardopt/shardopt.hpp>

namespace launcher {

/// Collective. Runs that print the same hash have the same bits in every weight.
inline std::uint64_t hash_of_masters(shardopt::AnyOptimizer& optimizer) {
  std::uint64_t hash = 0;
  for (const shardopt::TensorSpec& spec : optimizer.model().tensors()) {
    const std::vector<float> values = optimizer.read(spec.name, shardopt::Field::Master);
    hash = XXH64(values.data(), values.size() * sizeof(float), hash);
  }
  return hash;
}

}  // namespace launcher
