// Arithmetic on subnormal numbers is up to a hundred times slower, and decaying state passes through them.
#pragma once

#include "simd/vector.h"

namespace kvtide::KVTIDE_ISA {

// While one lives, this thread takes them as zero. The compiler does not know that, and could move arithmetic past
// either end: do the work in a function that is not inlined.
class FlushSubnormals {
 public:
  FlushSubnormals() { write(saved_ | kFlags); }
  ~FlushSubnormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlags = 0x8040;  // MXCSR: flush to zero, denormals are zero
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t flags) { __builtin_ia32_ldmxcsr(uint32_t(flags)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;  // FPCR.FZ
  static uint64_t read() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(uint64_t flags) { asm volatile("msr fpcr, %0" ::"r"(flags) : "memory"); }
#else
  static constexpr uint64_t kFlags = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  const uint64_t saved_ = read();
};

}  // namespace kvtide::KVTIDE_ISA
