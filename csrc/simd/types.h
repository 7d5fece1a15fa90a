// The compiler's own vector types, which bring arithmetic, comparison and ?: with them.
// The including header sets KVTIDE_LANES; the build sets KVTIDE_ISA, the namespace.
#pragma once

#include <cstdint>
#include <cstring>

#define KVTIDE_INLINE inline __attribute__((always_inline))
#define KVTIDE_UNROLL _Pragma("GCC unroll 16")

namespace kvtide::KVTIDE_ISA {

constexpr int kLanes = KVTIDE_LANES;

constexpr float kMaxWideScalar = 32000;  // NEON splits a scalar into two signed bytes

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
KVTIDE_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
KVTIDE_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Hides a value's origin on x86. Otherwise GCC regroups sums until it runs out of registers, and repeats loads.
template <class Vector>
KVTIDE_INLINE Vector opaque(Vector x) {
#if KVTIDE_LANES > 4 && !defined(KVTIDE_EMULATED)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// What it points to is read again at each use, and so takes no register.
template <class Value>
KVTIDE_INLINE const Value* unknown(const Value* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

KVTIDE_INLINE Floats splat(float x) { return x - Floats{}; }  // unlike x + 0, exactly x
KVTIDE_INLINE Ints splat(int32_t x) { return x - Ints{}; }

}  // namespace kvtide::KVTIDE_ISA
