#pragma once
#if defined(__x86_64__)

#include <cstddef>

#include <immintrin.h>

#include <shardopt/core/formats.hpp>

// An attribute in place of a compiler flag, so that a plain -O2 build has this code and runs it only where it can.
#define SHARDOPT_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace shardopt::kernels {

struct Avx2Lane {
  using V = Avx2Lane;
  using Word = unsigned __attribute__((vector_size(32)));
  static constexpr std::size_t kWidth = 8;

  __m256 value;

  Avx2Lane() = default;
  SHARDOPT_AVX2 explicit Avx2Lane(__m256 vector) : value(vector) {}
  SHARDOPT_AVX2 explicit Avx2Lane(float scalar) : value(_mm256_set1_ps(scalar)) {}

  SHARDOPT_AVX2 static V load(const float* from) { return V(_mm256_loadu_ps(from)); }
  SHARDOPT_AVX2 static V load(const Float16* from) { return V(_mm256_cvtph_ps(load_halves(from))); }
  SHARDOPT_AVX2 static V load(const BFloat16* from) {
    const __m256i places =
        _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
    return from_bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(from)), places));
  }
  SHARDOPT_AVX2 static V load_lower(const BFloat16* from) {
    return from_bits(_mm256_cvtepu16_epi32(load_halves(from)));
  }

  SHARDOPT_AVX2 void store(float* to) const { _mm256_storeu_ps(to, value); }
  SHARDOPT_AVX2 void store(Float16* to) const { store_halves(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
  SHARDOPT_AVX2 void store(BFloat16* to) const {
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i bias = _mm256_add_epi32(_mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1)), splat(0x7FFF));
    const __m256i is_nan =
        _mm256_cmpgt_epi32(_mm256_and_si256(bits, splat(~detail::kSignMask)), splat(detail::kExponentMask));
    from_bits(_mm256_blendv_epi8(_mm256_add_epi32(bits, bias), _mm256_or_si256(bits, splat(0x40'0000)), is_nan))
        .store_upper(to);
  }
  SHARDOPT_AVX2 void store_upper(BFloat16* to) const { store_bytes(to, 0x0F0E'0B0A'0706'0302); }
  SHARDOPT_AVX2 void store_lower(BFloat16* to) const { store_bytes(to, 0x0D0C'0908'0504'0100); }

  SHARDOPT_AVX2 friend V operator+(V a, V b) { return V(_mm256_add_ps(a.value, b.value)); }
  SHARDOPT_AVX2 friend V operator-(V a, V b) { return V(_mm256_sub_ps(a.value, b.value)); }
  SHARDOPT_AVX2 friend V operator*(V a, V b) { return V(_mm256_mul_ps(a.value, b.value)); }
  SHARDOPT_AVX2 friend V operator/(V a, V b) { return V(_mm256_div_ps(a.value, b.value)); }
  SHARDOPT_AVX2 friend V fma(V a, V b, V c) { return V(_mm256_fmadd_ps(a.value, b.value, c.value)); }
  SHARDOPT_AVX2 friend V sqrt(V a) { return V(_mm256_sqrt_ps(a.value)); }
  SHARDOPT_AVX2 friend V sign(V a) {
    const __m256 zero = _mm256_setzero_ps();
    return V(_mm256_or_ps(_mm256_and_ps(_mm256_cmp_ps(a.value, zero, _CMP_GT_OQ), V(1.0F).value),
                          _mm256_and_ps(_mm256_cmp_ps(a.value, zero, _CMP_LT_OQ), V(-1.0F).value)));
  }
  SHARDOPT_AVX2 friend V flush_subnormal(V a) {
    const __m256i exponent = _mm256_and_si256(_mm256_castps_si256(a.value), splat(detail::kExponentMask));
    return V(_mm256_andnot_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(exponent, splat(0))), a.value));
  }
  SHARDOPT_AVX2 friend float fold(V a) {
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(a.value), _mm256_extractf128_ps(a.value, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
  }

 private:
  SHARDOPT_AVX2 static __m256i splat(unsigned bits) { return _mm256_set1_epi32(static_cast<int>(bits)); }
  SHARDOPT_AVX2 static __m128i load_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  SHARDOPT_AVX2 static V from_bits(__m256i bits) { return V(_mm256_castsi256_ps(bits)); }
  // `chosen` lists eight of the bytes of each half of the vector.
  SHARDOPT_AVX2 void store_bytes(void* to, long long chosen) const {
    const __m256i picked = _mm256_shuffle_epi8(_mm256_castps_si256(value), _mm256_set1_epi64x(chosen));
    store_halves(to, _mm_unpacklo_epi64(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1)));
  }
  SHARDOPT_AVX2 static void store_halves(void* to, __m128i halves) {
    _mm_storeu_si128(static_cast<__m128i*>(to), halves);
  }
};

}  // namespace shardopt::kernels

#endif
