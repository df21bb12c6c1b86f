#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <shardopt/core/errors.hpp>

namespace shardopt {

/// The instruction sets that the CPU kernels come in.
enum class Isa : std::uint8_t { Scalar, Avx2, Avx512, Neon };

/// The slowest first.
inline constexpr std::array<Isa, 4> kIsas{Isa::Scalar, Isa::Neon, Isa::Avx2, Isa::Avx512};

constexpr std::string_view name_of(Isa isa) {
  if (isa == Isa::Scalar) return "scalar";
  if (isa == Isa::Neon) return "neon";
  return isa == Isa::Avx2 ? "avx2" : "avx512";
}

struct CpuFeatures {
  bool avx2 = false;
  bool fma = false;
  bool f16c = false;
  bool avx512f = false;
  bool os_saves_ymm = false;
  bool os_saves_zmm = false;
  bool neon = false;
  bool clflushopt = false;

  /// Asks the processor that this runs on.
  static CpuFeatures detect() {
    CpuFeatures features;
#if defined(__x86_64__)
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) == 0 || (ecx & bit_OSXSAVE) == 0) return features;
    features.fma = (ecx & bit_FMA) != 0;
    features.f16c = (ecx & bit_F16C) != 0;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    features.os_saves_ymm = (eax & 0x06) == 0x06;
    features.os_saves_zmm = (eax & 0xE6) == 0xE6;
    if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0) return features;
    features.avx2 = (ebx & bit_AVX2) != 0;
    features.avx512f = (ebx & bit_AVX512F) != 0;
    features.clflushopt = (ebx & bit_CLFLUSHOPT) != 0;
#elif defined(__aarch64__)
    features.neon = true;
#endif
    return features;
  }

  [[nodiscard]] bool can_run(Isa isa) const {
    if (isa == Isa::Scalar) return true;
    if (isa == Isa::Neon) return neon;
    return avx2 && fma && f16c && os_saves_ymm && (isa == Isa::Avx2 || (avx512f && os_saves_zmm));
  }

  [[nodiscard]] Isa best_isa() const {
    Isa best = Isa::Scalar;
    for (const Isa isa : kIsas) best = can_run(isa) ? isa : best;
    return best;
  }

  /// `wanted` if it is set and can run, else the best.
  [[nodiscard]] Isa choose(std::optional<Isa> wanted) const {
    if (wanted && !can_run(*wanted)) {
      throw ConfigError({"this machine cannot run ", name_of(*wanted), " kernels; its best is ", name_of(best_isa())});
    }
    return wanted.value_or(best_isa());
  }
};

}  // namespace shardopt
