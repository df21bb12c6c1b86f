#pragma once

#if defined(__aarch64__)

#include <cstddef>
#include <cstdint>

#include <arm_neon.h>

#include <shardopt/core/formats.hpp>

namespace shardopt::kernels {

/// Needs only what every 64-bit Arm processor has.
struct NeonLane {
  using V = NeonLane;
  using Word = uint32x4_t;
  static constexpr std::size_t kWidth = 4;

  float32x4_t value;

  NeonLane() = default;
  explicit NeonLane(float32x4_t vector) : value(vector) {}
  explicit NeonLane(float scalar) : value(vdupq_n_f32(scalar)) {}

  static V load(const float* from) { return V(vld1q_f32(from)); }
  static V load(const Float16* from) { return V(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)))); }
  static V load(const BFloat16* from) { return from_bits(vshll_n_u16(vld1_u16(&from->bits), 16)); }

  void store(float* to) const { vst1q_f32(to, value); }
  void store(Float16* to) const { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
  void store(BFloat16* to) const {
    const Word rounded = bits() + (bits() >> 16 & 1U) + 0x7FFFU;
    const Word is_nan = vcgtq_u32(bits() & ~detail::kSignMask, vdupq_n_u32(detail::kExponentMask));
    from_bits(vbslq_u32(is_nan, bits() | 0x40'0000U, rounded)).store_upper(to);
  }
  void store_upper(BFloat16* to) const { vst1_u16(&to->bits, vshrn_n_u32(bits(), 16)); }
  void store_lower(BFloat16* to) const { vst1_u16(&to->bits, vmovn_u32(bits())); }
  static V load_lower(const BFloat16* from) { return from_bits(vmovl_u16(vld1_u16(&from->bits))); }

  friend V operator+(V a, V b) { return V(vaddq_f32(a.value, b.value)); }
  friend V operator-(V a, V b) { return V(vsubq_f32(a.value, b.value)); }
  friend V operator*(V a, V b) { return V(vmulq_f32(a.value, b.value)); }
  friend V operator/(V a, V b) { return V(vdivq_f32(a.value, b.value)); }
  friend V fma(V a, V b, V c) { return V(vfmaq_f32(c.value, a.value, b.value)); }
  friend V sqrt(V a) { return V(vsqrtq_f32(a.value)); }
  friend V sign(V a) {
    return from_bits((vcgtzq_f32(a.value) & V(1.0F).bits()) | (vcltzq_f32(a.value) & V(-1.0F).bits()));
  }
  friend V flush_subnormal(V a) {
    return from_bits(a.bits() & vtstq_u32(a.bits(), vdupq_n_u32(detail::kExponentMask)));
  }
  friend float fold(V a) { return vpadds_f32(vadd_f32(vget_low_f32(a.value), vget_high_f32(a.value))); }

 private:
  [[nodiscard]] Word bits() const { return vreinterpretq_u32_f32(value); }
  static V from_bits(Word bits) { return V(vreinterpretq_f32_u32(bits)); }
};

}  // namespace shardopt::kernels

#endif
