// What is done to a head before it is stored or used: its norm, RoPE, and the pool's bounds.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

// A head is too short to pay for a call of memcpy, whose stores the loads that follow must also wait for.
KVTIDE_INLINE void copy_floats(const float* source, int count, float* target) {
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) store(target + at, opaque(load(source + at)));
  for (; at < count; ++at) target[at] = opaque(source[at]);
}

KVTIDE_INLINE float squared_length(const float* head, int size) {
  Floats squares{};
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) squares = fma(load(head + at), load(head + at), squares);
  float total = sum_across(squares)[0];
  for (; at < size; ++at) total += head[at] * head[at];
  return total;
}

// `gain` may be null.
inline void normalize_head(float* head, int size, const float* gain, float epsilon) {
  const float factor = 1 / __builtin_sqrtf(squared_length(head, size) / float(size) + epsilon);
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) {
    store(head + at, load(head + at) * factor * (gain ? load(gain + at) : splat(1.0f)));
  }
  for (; at < size; ++at) head[at] = head[at] * factor * (gain ? gain[at] : 1);
}

// Turns channel i with channel half + i. `cosines` is followed by the sines.
inline void turn_pairs(const float* head, const float* cosines, int half, float scale, float* target) {
  const float* sines = cosines + half;
  int at = 0;
  const auto turn = [&]<class Part>(Part) {
    for (constexpr int kStep = sizeof(Part) / sizeof(float); at + kStep <= half; at += kStep) {
      const Part first = load<Part>(head + at), second = load<Part>(head + half + at);
      const Part cosine = load<Part>(cosines + at), sine = load<Part>(sines + at);
      store(target + at, (first * cosine - second * sine) * scale);
      store(target + half + at, (second * cosine + first * sine) * scale);
    }
  };
  turn(Floats{});
  turn(0.0f);
}

inline void rotate_head(const Attention& attention, int token, float* head, const float* gain, float scale) {
  if (gain) normalize_head(head, attention.head_dim, gain, attention.epsilon);
  turn_pairs(head, attention.rotations + token * attention.rotation_stride, attention.head_dim / 2, scale, head);
}

constexpr float kHalfMax = 65504;

// NaN is not.
inline bool is_in_half_range(const float* head, int size) {
  Ints misses{};
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) misses |= ~(abs(load(head + at)) <= kHalfMax);
  bool is_in_range = sum_across(misses)[0] == 0;
  for (; at < size; ++at) is_in_range &= __builtin_fabsf(head[at]) <= kHalfMax;
  return is_in_range;
}

// No page holds an infinity, even in a row that is reported as out of range.
KVTIDE_INLINE Floats clamp_to_half(Floats x) { return min(max(x, splat(-kHalfMax)), splat(kHalfMax)); }

}  // namespace kvtide::KVTIDE_ISA
