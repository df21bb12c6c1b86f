#pragma once

#include <cstdint>

namespace shardopt {

/// What is split over the ranks. Each stage adds to the one before.
enum class Stage : std::uint8_t {
  One = 1,    ///< masters and moments
  Two = 2,    ///< and gradients
  Three = 3,  ///< and weights
};

constexpr bool shards_gradients(Stage stage) { return stage != Stage::One; }
constexpr bool shards_weights(Stage stage) { return stage == Stage::Three; }

}  // namespace shardopt
