// The best instruction set that the compiler's flags allow, and what follows from its few primitives.
#pragma once

#include <utility>

#if defined(__AVX512BW__) || defined(KVTIDE_EMULATED)
#include "simd/avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "simd/avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace kvtide::KVTIDE_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

// Ours, not the standard library's: the linker would merge those across instruction sets.
constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a > b ? a : b; }
constexpr float min(float a, float b) { return a < b ? a : b; }
constexpr float max(float a, float b) { return a > b ? a : b; }

KVTIDE_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

template <int... Lane>
KVTIDE_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
KVTIDE_INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>()); }

template <int Distance, class Vector, int... Lane>
KVTIDE_INLINE Vector exchange(Vector x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class Vector>
KVTIDE_INLINE Vector exchange(Vector x) {
  return exchange<Distance>(x, std::make_integer_sequence<int, kLanes>());
}

// Each lane becomes the sum of those that equal it modulo Distance.
template <int Distance = 1, class Vector>
KVTIDE_INLINE Vector sum_across(Vector x) {
  if constexpr (Distance < kLanes) {
    return sum_across<2 * Distance>(x + exchange<Distance>(x));
  } else {
    return x;
  }
}

template <int Distance = 1>
KVTIDE_INLINE Floats max_across(Floats x) {
  if constexpr (Distance < kLanes) {
    return max_across<2 * Distance>(max(x, exchange<Distance>(x)));
  } else {
    return x;
  }
}

// Adding this leaves a small number's nearest integer in the low bits of the float.
constexpr float kRounder = 0x1.8p23f;

KVTIDE_INLINE Ints round_to_int(Floats x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

// 2^x for x <= 126, within 3e-7. Below -100, and for NaN, exactly 0: subnormal products are slow.
KVTIDE_INLINE Floats exp2(Floats x) {
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
  Floats power = splat(0.00132647273f);
  power = fma(power, fraction, splat(0.00967151305f));
  power = fma(power, fraction, splat(0.0555073375f));
  power = fma(power, fraction, splat(0.240222421f));
  power = fma(power, fraction, splat(0.693146978f));
  power = fma(power, fraction, splat(1.0f));
  return x >= -100.0f ? Floats(Words(power) + (Words(shifted) << 23)) : Floats{};
}

// 2^x for x <= 0, within 0.18%, in two thirds of the instructions. Below -63.5, and for NaN, exactly 0.
KVTIDE_INLINE Floats quick_exp2(Floats x) {
  // The whole part's exponent is 63 short, so at the floor its bits are all 0. The polynomial makes up for that.
  constexpr float kFloor = -64, kShort = 0x1p63f;
  x = max(x, splat(kFloor));
  const Floats shifted = x + (kRounder - kFloor);
  const Floats fraction = x - (shifted - (kRounder - kFloor));
  const Floats slope = fma(splat(0.238429f * kShort), fraction, splat(0.703448f * kShort));
  return fma(slope, fraction, splat(1.000443f * kShort)) * Floats(Words(shifted) << 23);
}

}  // namespace kvtide::KVTIDE_ISA
