// Writes and reads float16 pages.
#pragma once

#include "kernels/attention/read_ahead.h"
#include "kernels/attention/rope.h"
#include "kernels/attention/span_tile.h"

namespace kvtide::KVTIDE_ISA {

// Clamped, so that a page never holds an infinity. Writes up to a vector past `size`.
inline void narrow_head(const float* head, int size, uint16_t* target) {
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) store_halves(target + at, clamp_to_half(load(head + at)));
  if (at == size) return;
  float tail[kLanes] = {};  // what follows the head is another thread's
  std::memcpy(tail, head + at, (size - at) * sizeof(float));
  store_halves(target + at, clamp_to_half(load(tail)));
}

inline void store_half_row(uint16_t* page, int offset, int size, const float* key, const float* value) {
  uint16_t halves[kMaxHeadDim];
  narrow_head(key, size, halves);
  for (int at = 0; at < size; ++at) page[at * kPageRows + offset] = halves[at];
  narrow_head(value, size, halves);
  std::memcpy(page + (kPageRows + offset) * size, halves, size * sizeof(uint16_t));
}

// target[:32] (+)= scalars[:depth] x halves[:depth][:32], for each of the rows. Prefetches as many bytes as it reads.
template <int Count>
KVTIDE_INLINE void page_product(const float* scalars, const uint16_t* halves, int stride, int depth, float* target,
                                bool accumulate, ReadAhead& ahead, const uint8_t* soon) {
  // Few queries take more columns at a time, so that they too have sums enough to keep the multipliers busy.
  constexpr int kPairs = min(kGroup / kPanelWidth, 3 * Count <= kTileRows ? 2 : 1), kColumns = kPairs * kPanelWidth;
  for (int column = 0; column < kGroup; column += kColumns) {
    Pair sums[kPairs][Count] = {};
    if (accumulate) {
      KVTIDE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) load_sums(sums[pair], target + column + pair * kPanelWidth);
    }
    const uint16_t* next = halves + column;
    const float *scalar = scalars, *end = scalars + depth;
    const auto add_row = [&]() __attribute__((always_inline)) {
      KVTIDE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        add_outer_product<kAttentionStride>(sums[pair], scalar, load_half_pair(next + pair * kPanelWidth));
      }
      ++scalar, next += stride;
    };
    if (depth % 2) add_row();
    while (scalar < end) {
      constexpr int kBytes = 2 * kColumns * sizeof(uint16_t);
      ahead.advance<kBytes>();
      prefetch_on<kBytes>(soon);
      add_row();
      add_row();
    }
    KVTIDE_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) store_sums(target + column + pair * kPanelWidth, sums[pair]);
  }
}

struct HalfTile : SpanTile {
  void score(ReadAhead& ahead) const {
    with_rows(count, [&]<int Count>() { ahead = multiply_keys<Count>(ahead); });
  }
  void mix(ReadAhead& ahead) const {
    with_rows(count, [&]<int Count>() { ahead = multiply_values<Count>(ahead); });
  }

 private:
  // These take a copy of the read-ahead, which can stay in registers.
  template <int Count>
  __attribute__((noinline)) ReadAhead multiply_keys(ReadAhead ahead) const {
    const int head_dim = attention.head_dim, end = end_page();
    for (int page = first_page(); page < end; ++page) {
      const uint16_t* next = page + 1 < end ? pages[page + 1] : pages[first_page()] + kPageRows * head_dim;
      page_product<Count>(queries[0], pages[page], kPageRows, head_dim, scores[0] + page * kPageRows, false, ahead,
                          bytes(next));
    }
    return ahead;
  }

  // A partial's channels are padded in front: a vector that overhangs a row of values then reads earlier bytes of the
  // same page, never past the pool.
  template <int Count>
  __attribute__((noinline)) ReadAhead multiply_values(ReadAhead ahead) const {
    const int head_dim = attention.head_dim, size = padded_head_dim(attention), end = end_page();
    for (int page = first_page(); page < end; ++page) {
      const uint16_t* values = pages[page] + kPageRows * head_dim - (size - head_dim);
      const uint16_t* next = page + 1 < end ? pages[page + 1] + kPageRows * head_dim : upcoming[0];
      // Unwritten rows are left out: 0 x NaN is NaN.
      const int depth = min(kPageRows, rows.end - page * kPageRows);
      for (int at = 0; at < size; at += kGroup) {
        page_product<Count>(scores[0] + page * kPageRows, values + at, head_dim, depth, partials[0] + at,
                            page > first_page(), ahead, bytes(next + at * kPageRows));
      }
    }
    return ahead;
  }
};

}  // namespace kvtide::KVTIDE_ISA
