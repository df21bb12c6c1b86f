#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>

namespace shardopt::kernels {

/// The lane of width one: for processors without vectors, and for the tails of other lanes.
struct ScalarLane {
  using V = ScalarLane;
  using Word = std::uint32_t;
  static constexpr std::size_t kWidth = 1;

  float value;

  ScalarLane() = default;
  SHARDOPT_HOST_DEVICE explicit ScalarLane(float scalar) : value(scalar) {}

  template <Element T>
  SHARDOPT_HOST_DEVICE static V load(const T* from) {
    return V(static_cast<float>(*from));
  }
  template <Element T>
  SHARDOPT_HOST_DEVICE void store(T* to) const {
    *to = T(value);
  }
  SHARDOPT_HOST_DEVICE void store_upper(BFloat16* to) const {
    to->bits = static_cast<std::uint16_t>(detail::bits_of(value) >> 16);
  }
  SHARDOPT_HOST_DEVICE void store_lower(BFloat16* to) const {
    to->bits = static_cast<std::uint16_t>(detail::bits_of(value));
  }
  SHARDOPT_HOST_DEVICE static V load_lower(const BFloat16* from) { return V(detail::float_from(from->bits)); }

  SHARDOPT_HOST_DEVICE friend V operator+(V a, V b) { return V(a.value + b.value); }
  SHARDOPT_HOST_DEVICE friend V operator-(V a, V b) { return V(a.value - b.value); }
  SHARDOPT_HOST_DEVICE friend V operator*(V a, V b) { return V(a.value * b.value); }
  SHARDOPT_HOST_DEVICE friend V operator/(V a, V b) { return V(a.value / b.value); }
  SHARDOPT_HOST_DEVICE friend V fma(V a, V b, V c) { return V(::fmaf(a.value, b.value, c.value)); }
  SHARDOPT_HOST_DEVICE friend V sqrt(V a) { return V(::sqrtf(a.value)); }
  SHARDOPT_HOST_DEVICE friend V sign(V a) {
    return V(static_cast<float>((a.value > 0 ? 1 : 0) - (a.value < 0 ? 1 : 0)));
  }
  SHARDOPT_HOST_DEVICE friend V flush_subnormal(V a) {
    return (detail::bits_of(a.value) & detail::kExponentMask) == 0 ? V(0.0F) : a;
  }
  SHARDOPT_HOST_DEVICE friend float fold(V a) { return a.value; }
};

}  // namespace shardopt::kernels
