#include <cstring>
#include <numeric>
#include <vector>

#include <doctest/doctest.h>

#include <shardopt/kernels/cpu/loops.hpp>

using namespace shardopt;

TEST_CASE(
    "every float but NaN comes back from its two halves, and its weight is the nearest, with ties away from zero") {
  // One batch is all the floats that share an upper half.
  constexpr std::size_t kBatch = 1 << 16;
  const Isa isa = CpuFeatures::detect().best_isa();
  std::vector<std::uint32_t> bits(kBatch);
  std::vector<BFloat16> upper(kBatch), lower(kBatch);
  std::vector<float> joined(kBatch);
  const kernels::Masters halves{reinterpret_cast<std::byte*>(upper.data()), lower.data()};
  const ConstElements floats{reinterpret_cast<const std::byte*>(bits.data()), kBatch, Format::Fp32};

  std::size_t exact = 0, still_nan = 0, nearest = 0;
  for (std::uint32_t top = 0; top <= 0xFFFF; ++top) {
    std::iota(bits.begin(), bits.end(), top << 16);
    kernels::apply_to_range(isa, kernels::SplitElements{halves, floats}, 0, kBatch);
    kernels::apply_to_range(isa, kernels::JoinElements{joined.data(), halves}, 0, kBatch);
    if ((top & 0x7F80) != 0x7F80) {
      exact += std::memcmp(floats.data, std::as_bytes(std::span(joined)).data(), floats.bytes()) == 0 ? kBatch : 0;
      nearest += upper[0].bits == top && upper[0x7FFF].bits == top && upper[0x8000].bits == top + 1 &&
                         upper[0xFFFF].bits == top + 1
                     ? 1U
                     : 0U;
      continue;
    }
    for (std::size_t k = 0; k < kBatch; ++k) {
      exact += std::isinf(joined[k]) && detail::bits_of(joined[k]) == bits[k] && upper[k].bits == top ? 1U : 0U;
      still_nan += std::isnan(joined[k]) && std::isnan(static_cast<float>(upper[k])) ? 1U : 0U;
    }
  }
  constexpr std::size_t kNans = (1 << 24) - 2;
  CHECK(exact == (std::size_t{1} << 32) - kNans);
  CHECK(still_nan == kNans);
  CHECK(nearest == 0x10000 - 256);
}
