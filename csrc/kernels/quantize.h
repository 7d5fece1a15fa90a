// Turns a group of weights or inputs into small integers.
//
// Both are first rotated by the same Hadamard transform, which leaves their dot product as it is and spreads any
// outlier over the group. A group has two halves: the first two of every four values, and the other two. The integers
// of each half have a length of at most 181, so by Cauchy-Schwarz a half's dot product fits 16 bits (181^2 < 2^15);
// and each input, and each pair of them, is at most 127 in size, so a pair's products with weights up to 255 do too.
// Only simd/pair_dot.h needs these bounds. All instruction sets keep them, so that all run the same model.
#pragma once

#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kGroupVectors = kGroup / kLanes;
using Group = Floats[kGroupVectors];

constexpr int kMaxLength = 181;

template <int Distance = 1>
KVTIDE_INLINE void hadamard(Group& x) {
  if constexpr (Distance < kLanes) {
    const Floats signs = (lane_numbers() & Distance) == 0 ? splat(1.0f) : splat(-1.0f);
    KVTIDE_UNROLL
    for (Floats& part : x) part = fma(part, signs, exchange<Distance>(part));
  } else {
    KVTIDE_UNROLL
    for (int part = 0; part < kGroupVectors; ++part) {
      if (part & Distance / kLanes) continue;
      const Floats low = x[part], high = x[part + Distance / kLanes];
      x[part] = low + high;
      x[part + Distance / kLanes] = low - high;
    }
  }
  if constexpr (2 * Distance < kGroup) hadamard<2 * Distance>(x);
}

// Of read(first), read(first + kLanes), ...
template <class Read>
KVTIDE_INLINE void rotate_group(const Read& read, int first, Group& target) {
  Group x;
  KVTIDE_UNROLL
  for (int part = 0; part < kGroupVectors; ++part) x[part] = read(first + part * kLanes);
  hadamard(x);
  KVTIDE_UNROLL
  for (int part = 0; part < kGroupVectors; ++part) target[part] = x[part];
}

// Lanes 0 and 2 get the sums over the group's two halves.
template <class Vector>
KVTIDE_INLINE Vector sum_halves(Vector x) {
  return sum_across<4>(x + exchange<1>(x));
}

// In each lane, the square of the smallest step between integers that keeps the bounds for its values and its half.
template <bool IsInput, int MaxLength = kMaxLength>
KVTIDE_INLINE Floats finest_steps_squared(const Group& x) {
  // Rounding moves each value by up to a half: a half's length by up to 2, and a pair's sum by up to 1.
  constexpr float kLength = float(MaxLength - 2.1), kPairSum = 126.9f;
  Floats squares{}, peak{};
  KVTIDE_UNROLL
  for (const Floats part : x) {
    squares = fma(part, part, squares);
    peak = max(peak, abs(part));
    if constexpr (IsInput) peak = max(peak, abs(part + exchange<1>(part)));
  }
  const Floats by_length = sum_halves(squares) * (1 / (kLength * kLength));
  const Floats by_peak = peak * peak * (1 / (kPairSum * kPairSum));
  return max(by_length, by_peak);
}

template <bool IsInput>
KVTIDE_INLINE float finest_step_squared(const Group& x) {
  return max_across(max(finest_steps_squared<IsInput>(x), splat(1e-36f)))[0];
}

// Returns the integers' sums. Only their low bits count: there the rounder has left each integer.
KVTIDE_INLINE Words round_group(const Group& x, Floats per_step, int8_t* target) {
  Words total{};
  KVTIDE_UNROLL
  for (int part = 0; part < kGroupVectors; ++part) {
    const Ints integers = Ints(fma(x[part], per_step, splat(kRounder)));
    store_bytes(reinterpret_cast<uint8_t*>(target) + part * kLanes, integers);
    total += Words(integers);
  }
  return total;
}

struct InputGroup {
  int8_t values[kGroup];
  int32_t correction;
  float step;
};

constexpr int kInputBatch = 32;

// Quantizes up to kInputBatch groups of read(0), read(kLanes), ... A group's work is one long chain of dependent
// instructions, so it is cut into short passes over all groups, which the processor overlaps.
template <class Read>
KVTIDE_INLINE void quantize_inputs(const Read& read, int count, InputGroup* targets, int stride) {
  Group rotated[kInputBatch];
  float steps[kInputBatch], inverses[kInputBatch];
  for (int group = 0; group < count; ++group) rotate_group(read, group * kGroup, rotated[group]);
  for (int group = 0; group < count; ++group) steps[group] = finest_step_squared<true>(rotated[group]);
  for (int group = 0; group < count; ++group) {
    steps[group] = __builtin_sqrtf(steps[group]);
    inverses[group] = 1 / steps[group];
  }
  for (int group = 0; group < count; ++group, targets += stride) {
    const Words total = sum_halves(round_group(rotated[group], splat(inverses[group]), targets->values));
    targets->correction = Dot::correction(int16_t(total[0]), int16_t(total[2]), 128);
    targets->step = steps[group];
  }
}

// Eight bits a weight, stored with 128 added.
struct Int8 {
  static constexpr int kBits = 8;

  static float step(const Group& x) { return __builtin_sqrtf(finest_step_squared<false>(x)); }
  static KVTIDE_INLINE Ints encode(Floats in_steps) { return round_to_int(in_steps) + 128; }
  static KVTIDE_INLINE Bytes decode(Bytes codes) { return codes; }
};

// Four bits pick one of the 16 levels that best fit a normal distribution (Lloyd-Max), which is what rotated weights
// follow. The levels are int8 weights, 16 to a standard deviation, so one kernel serves both formats.
struct Int4 {
  static constexpr int kBits = 4;
  static constexpr int kLevels[8] = {2, 6, 11, 15, 20, 26, 33, 44};
  static constexpr uint8_t kStored[16] = {130, 134, 139, 143, 148, 154, 161, 172, 126, 122, 117, 113, 108, 102, 95, 84};

  // Tries steps around the one that the group's spread suggests.
  static float step(const Group& x) {
    Floats squares{};
    for (const Floats part : x) squares = fma(part, part, squares);
    const float spread = __builtin_sqrtf(max(sum_across(squares)[0] / kGroup, 1e-32f));
    float best_step = spread / 16, least_error = kInfinity;
    for (int trial = 0; trial < 10; ++trial) {
      const float step = spread / 16 * (0.78f + 0.055f * float(trial));
      Floats errors{};
      KVTIDE_UNROLL
      for (const Floats part : x) {
        const Floats size = abs(part) * (1 / step);
        const Floats error = (size - nearest_level(size)) * step;
        errors = fma(error, error, errors);
      }
      if (const float error = sum_across(errors)[0]; error < least_error) least_error = error, best_step = step;
    }
    return best_step;
  }

  static KVTIDE_INLINE Ints encode(Floats in_steps) {
    Ints codes = in_steps < 0 ? splat(8) : splat(0);
    KVTIDE_UNROLL
    for (int level = 1; level < 8; ++level) codes = abs(in_steps) > boundary(level) ? codes + 1 : codes;
    return codes;
  }
  static KVTIDE_INLINE Bytes decode(Bytes codes) { return look_up(kStored, codes & 15); }

 private:
  static constexpr float boundary(int level) { return float(kLevels[level - 1] + kLevels[level]) / 2; }

  static KVTIDE_INLINE Floats nearest_level(Floats size) {
    Floats nearest = splat(float(kLevels[0]));
    KVTIDE_UNROLL
    for (int level = 1; level < 8; ++level) nearest = size > boundary(level) ? splat(float(kLevels[level])) : nearest;
    return nearest;
  }
};

}  // namespace kvtide::KVTIDE_ISA
