#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace shardopt::kernels {

/// IEEE arithmetic for a scope, whatever the user has set. A kernel may run on the user's thread or on another, and
/// with flush-to-zero on only one of them its bits would depend on timing.
class StandardFloatMode {
#if defined(__x86_64__)
 public:
  StandardFloatMode() { _mm_setcsr(kStandard); }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kStandard = 0x1F80;  // round to nearest, keep subnormals, trap on nothing
  unsigned saved_ = _mm_getcsr();
#elif defined(__aarch64__)
 public:
  StandardFloatMode() {
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved_));
    set(0);
  }  // as above
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() { set(saved_); }

 private:
  static void set(unsigned long mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

  unsigned long saved_ = 0;
#endif
};

}  // namespace shardopt::kernels
