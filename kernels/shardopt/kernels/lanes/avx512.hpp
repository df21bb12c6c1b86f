#pragma once
#if defined(__x86_64__)

#include <cstddef>

#include <immintrin.h>

#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/lanes/avx2.hpp>

#define SHARDOPT_AVX512 __attribute__((target("avx512f,avx2,fma,f16c")))

namespace shardopt::kernels {

/// Needs only AVX-512F. The zero-masking intrinsics with a full mask compile to the plain instructions; the plain
/// intrinsics would raise a false -Wmaybe-uninitialized in the user's build under GCC 12.
struct Avx512Lane {
  using V = Avx512Lane;
  using Word = unsigned __attribute__((vector_size(64)));
  static constexpr std::size_t kWidth = 16;
  static constexpr __mmask16 kAll = 0xFFFF;

  __m512 value;

  Avx512Lane() = default;
  SHARDOPT_AVX512 explicit Avx512Lane(__m512 vector) : value(vector) {}
  SHARDOPT_AVX512 explicit Avx512Lane(float scalar) : value(_mm512_set1_ps(scalar)) {}

  SHARDOPT_AVX512 static V load(const float* from) { return V(_mm512_loadu_ps(from)); }
  SHARDOPT_AVX512 static V load(const Float16* from) { return V(_mm512_maskz_cvtph_ps(kAll, load_halves(from))); }
  SHARDOPT_AVX512 static V load(const BFloat16* from) {
    const __m512i wide = _mm512_maskz_cvtepu16_epi32(kAll, load_halves(from));
    return V(_mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll, wide, 16)));
  }

  SHARDOPT_AVX512 void store(float* to) const { _mm512_storeu_ps(to, value); }
  SHARDOPT_AVX512 void store(Float16* to) const {
    store_halves(to, _mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }
  SHARDOPT_AVX512 void store(BFloat16* to) const {
    const __m512i bits = _mm512_castps_si512(value);
    const __m512i upper = _mm512_maskz_srli_epi32(kAll, bits, 16);
    const __m512i bias = _mm512_add_epi32(_mm512_and_si512(upper, splat(1)), splat(0x7FFF));
    const __m512i rounded = _mm512_maskz_srli_epi32(kAll, _mm512_add_epi32(bits, bias), 16);
    const __mmask16 is_nan =
        _mm512_cmpgt_epi32_mask(_mm512_and_si512(bits, splat(~detail::kSignMask)), splat(detail::kExponentMask));
    store_halves(to, _mm512_maskz_cvtepi32_epi16(kAll, _mm512_mask_or_epi32(rounded, is_nan, upper, splat(0x40))));
  }
  SHARDOPT_AVX512 void store_upper(BFloat16* to) const {
    store_halves(to, _mm512_maskz_cvtepi32_epi16(kAll, _mm512_maskz_srli_epi32(kAll, _mm512_castps_si512(value), 16)));
  }

  SHARDOPT_AVX512 void store_lower(BFloat16* to) const {
    store_halves(to, _mm512_maskz_cvtepi32_epi16(kAll, _mm512_castps_si512(value)));
  }
  SHARDOPT_AVX512 static V load_lower(const BFloat16* from) {
    return V(_mm512_castsi512_ps(_mm512_maskz_cvtepu16_epi32(kAll, load_halves(from))));
  }

  SHARDOPT_AVX512 friend V operator+(V a, V b) { return V(_mm512_add_ps(a.value, b.value)); }
  SHARDOPT_AVX512 friend V operator-(V a, V b) { return V(_mm512_sub_ps(a.value, b.value)); }
  SHARDOPT_AVX512 friend V operator*(V a, V b) { return V(_mm512_mul_ps(a.value, b.value)); }
  SHARDOPT_AVX512 friend V operator/(V a, V b) { return V(_mm512_div_ps(a.value, b.value)); }
  SHARDOPT_AVX512 friend V fma(V a, V b, V c) { return V(_mm512_fmadd_ps(a.value, b.value, c.value)); }
  SHARDOPT_AVX512 friend V sqrt(V a) { return V(_mm512_maskz_sqrt_ps(kAll, a.value)); }
  SHARDOPT_AVX512 friend V sign(V a) {
    const __m512 zero = _mm512_setzero_ps();
    const __m512 positive = _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a.value, zero, _CMP_GT_OQ), V(1.0F).value);
    return V(_mm512_mask_mov_ps(positive, _mm512_cmp_ps_mask(a.value, zero, _CMP_LT_OQ), V(-1.0F).value));
  }
  SHARDOPT_AVX512 friend V flush_subnormal(V a) {
    const __mmask16 is_normal = _mm512_test_epi32_mask(_mm512_castps_si512(a.value), splat(detail::kExponentMask));
    return V(_mm512_maskz_mov_ps(is_normal, a.value));
  }
  SHARDOPT_AVX512 friend float fold(V a) {
    const __m512d pairs = _mm512_castps_pd(a.value);
    return fold(Avx2Lane(_mm256_castpd_ps(_mm512_maskz_extractf64x4_pd(0xF, pairs, 0))) +
                Avx2Lane(_mm256_castpd_ps(_mm512_maskz_extractf64x4_pd(0xF, pairs, 1))));
  }

 private:
  SHARDOPT_AVX512 static __m512i splat(unsigned bits) { return _mm512_set1_epi32(static_cast<int>(bits)); }
  SHARDOPT_AVX512 static __m256i load_halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  SHARDOPT_AVX512 static void store_halves(void* to, __m256i halves) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), halves);
  }
};

}  // namespace shardopt::kernels

#endif
