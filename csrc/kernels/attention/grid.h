// Rounds a query or a key so that their product is exact: to multiples of a power of two, its step, with a length of at
// most 2^12 steps. No partial sum then passes 2^24 steps, so floats and integers give the same bits in any order.
#pragma once

#include "kernels/attention/rope.h"

namespace kvtide::KVTIDE_ISA {

// The finest steps that keep vectors within 2^12 of them, given their squared lengths. None is finer than float16's.
KVTIDE_INLINE Floats grid_steps(Floats squares) {
  const Words half_exponent = (Words(max(squares, splat(0x1p-26f))) + (1 << 23)) >> 24;
  return Floats((half_exponent + 52) << 23);
}

// A writer leaves room for what rounding adds to a length, so that a reader never finds a coarser step than its own.
constexpr float kWriterMargin = 1.01f, kReaderMargin = 1.001f;

inline void round_to_grid(float* head, int size) {
  const float rounder = grid_steps(splat(squared_length(head, size) * kWriterMargin))[0] * kRounder;
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) store(head + at, load(head + at) + rounder - rounder);
  for (; at < size; ++at) head[at] = head[at] + rounder - rounder;
}

}  // namespace kvtide::KVTIDE_ISA
