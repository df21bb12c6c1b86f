#pragma once

#include <cstdint>

#include <shardopt/core/attributes.hpp>

namespace shardopt {

/// Dynamic loss scaling. Every overflow skips its step.
struct LossScaling {
  float initial = 65536;
  std::uint32_t growth_interval = 1000;  ///< the scale doubles after this many clean steps in a row
  std::uint32_t hysteresis = 2;          ///< it halves from this overflow on, counted since it last doubled
  float minimum = 1;                     ///< needing less than this is a StalledError
  float maximum = 0x1p32F;
};

namespace kernels {

struct LossScaler {
  float scale = 1;
  std::uint32_t clean_steps = 0;
  std::uint32_t overflows = 0;

  SHARDOPT_HOST_DEVICE void after_clean_step(const LossScaling& scaling) {
    if (++clean_steps < scaling.growth_interval) return;
    *this = {.scale = 2 * scale < scaling.maximum ? 2 * scale : scaling.maximum};
  }

  /// False if the scale would have to fall below its minimum.
  [[nodiscard]] SHARDOPT_HOST_DEVICE bool after_overflow(const LossScaling& scaling) {
    clean_steps = 0;
    if (overflows + 1 < scaling.hysteresis) {
      ++overflows;
      return true;
    }
    if (scale <= scaling.minimum) return false;
    scale = scale / 2 > scaling.minimum ? scale / 2 : scaling.minimum;
    return true;
  }
};

}  // namespace kernels
}  // namespace shardopt
