#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>

namespace shardopt::kernels {

/// A sum of non-negative floats with no rounding, so it does not depend on who adds what in which order.
///
/// Each bin counts, as an integer, the terms of four neighbouring exponents. A term takes 27 bits, which leaves room
/// for 2^37 terms. Infinities and NaNs fall into a last bin of their own, which fast-math cannot optimise away.
struct ExactSum {
  static constexpr std::size_t kFiniteBins = 64;
  static constexpr std::size_t kBins = kFiniteBins + 1;

  /// A float as a count in one bin.
  struct Term {
    std::uint32_t bin, count;

    SHARDOPT_HOST_DEVICE explicit Term(float value) {
      const std::uint32_t bits = detail::bits_of(value);
      const std::uint32_t exponent = (bits & detail::kExponentMask) >> 23;
      const std::uint32_t fraction = bits & detail::kFractionMask;
      bin = (exponent + 1) / 4;
      count = (exponent == 0 ? fraction << 1 : fraction | 1U << 23) << (exponent + 1) % 4;
    }
  };

  std::uint64_t bins[kBins];

  void add(float value) {
    const Term term(value);
    bins[term.bin] += term.count;
  }

  void add(const ExactSum& other) {
    for (std::size_t bin = 0; bin < kBins; ++bin) bins[bin] += other.bins[bin];
  }

  [[nodiscard]] SHARDOPT_HOST_DEVICE bool is_finite() const { return bins[kFiniteBins] == 0; }

  /// The sum of the finite terms.
  [[nodiscard]] SHARDOPT_HOST_DEVICE double value() const {
    double sum = 0;
    double unit = 0x1p-151;
    for (std::size_t bin = 0; bin < kFiniteBins; ++bin, unit *= 16)
      sum = ::fma(static_cast<double>(bins[bin]), unit, sum);
    return sum;
  }
};

}  // namespace shardopt::kernels
