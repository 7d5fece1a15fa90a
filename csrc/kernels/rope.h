// Rotates queries and keys, and writes keys and values to their pages.
#pragma once

#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

KVTIDE_INLINE uint16_t* page_at(const Attention& attention, int block, int kv_head) {
  return attention.pages + block * attention.block_stride + size_t(kv_head) * 2 * kPageRows * attention.head_dim;
}

inline void normalize_head(float* head, int size, const float* gain, float epsilon) {
  Floats squares{};
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) squares = fma(load(head + at), load(head + at), squares);
  float total = sum_across(squares)[0];
  for (; at < size; ++at) total += head[at] * head[at];
  const float factor = 1 / __builtin_sqrtf(total / float(size) + epsilon);
  for (at = 0; at < size; ++at) head[at] = head[at] * factor * gain[at];
}

inline void rotate_head(const Attention& attention, int token, float* __restrict head, const float* gain, float scale) {
  if (gain) normalize_head(head, attention.head_dim, gain, attention.epsilon);
  const int half = attention.head_dim / 2;
  const float* cosines = attention.rotations + size_t(token) * attention.head_dim;
  const float* sines = cosines + half;
  int at = 0;
  const auto turn = [&]<class Part>(Part) {
    for (constexpr int kStep = sizeof(Part) / sizeof(float); at + kStep <= half; at += kStep) {
      const Part first = load<Part>(head + at), second = load<Part>(head + half + at);
      const Part cosine = load<Part>(cosines + at), sine = load<Part>(sines + at);
      store(head + at, (first * cosine - second * sine) * scale);
      store(head + half + at, (second * cosine + first * sine) * scale);
    }
  };
  turn(Floats{});
  turn(0.0f);
}

// Clamped, so that a page never holds an infinity. Reads and writes up to a vector past `size`.
inline void narrow_head(const float* head, int size, uint16_t* target) {
  constexpr float kHalfMax = 65504;
  for (int at = 0; at < size; at += kLanes) {
    store_halves(target + at, min(max(load(head + at), splat(-kHalfMax)), splat(kHalfMax)));
  }
}

inline void rotate_and_store(const Attention& attention, int token, int kv_head, int slot) {
  const int size = attention.head_dim, group = attention.heads / attention.kv_heads;
  float* row = attention.qkv + token * attention.qkv_stride;
  // Scores come out in base 2, ready for exp2.
  const float query_scale = kLog2E / __builtin_sqrtf(float(size));
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    rotate_head(attention, token, row + head * size, attention.query_gain, query_scale);
  }
  float* key = row + (attention.heads + kv_head) * size;
  rotate_head(attention, token, key, attention.key_gain, 1);

  uint16_t* page = page_at(attention, slot / kPageRows, kv_head);
  const int offset = slot % kPageRows;
  uint16_t halves[kMaxHeadDim];
  narrow_head(key, size, halves);
  for (int at = 0; at < size; ++at) page[at * kPageRows + offset] = halves[at];
  narrow_head(key + attention.kv_heads * size, size, halves);
  std::memcpy(page + (kPageRows + offset) * size, halves, size * sizeof(uint16_t));
}

}  // namespace kvtide::KVTIDE_ISA
