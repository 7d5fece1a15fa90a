// Writes and reads float16 pages.
#pragma once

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

// target (+)= scalars x halves, for one pair of vectors of columns. Prefetches as many bytes as it reads.
template <int Count>
KVTIDE_INLINE void page_product(const float* scalars, const uint16_t* halves, int stride, int depth, float* target,
                                bool accumulate, const uint16_t* upcoming) {
  Pair sums[Count] = {};
  if (accumulate) {
    KVTIDE_UNROLL
    for (int row = 0; row < Count; ++row) {
      sums[row] = {load(target + row * kAttentionStride), load(target + row * kAttentionStride + kLanes)};
    }
  }
#pragma GCC unroll 2
  for (int at = 0; at < depth; ++at, halves += stride) {
    prefetch_near(upcoming + at * kPanelWidth);
    add_outer_product<kAttentionStride>(sums, scalars + at, load_half_pair(halves));
  }
  KVTIDE_UNROLL
  for (int row = 0; row < Count; ++row) {
    store(target + row * kAttentionStride, sums[row].first);
    store(target + row * kAttentionStride + kLanes, sums[row].second);
  }
}

struct HalfTile : SpanTile {
  void score() const {
    with_rows(count, [&]<int Count>() { multiply_keys<Count>(); });
  }
  void mix() const {
    with_rows(count, [&]<int Count>() { multiply_values<Count>(); });
  }

  template <int Count>
  void multiply_keys() const {
    const int head_dim = attention.head_dim, end = end_page();
    for (int page = first_page(); page < end; ++page) {
      const uint16_t* next = page + 1 < end ? pages[page + 1] : pages[first_page()] + kPageRows * head_dim;
      for (int at = 0; at < kPageRows; at += kPanelWidth) {
        page_product<Count>(queries[0], pages[page] + at, kPageRows, head_dim, scores[0] + page * kPageRows + at, false,
                            next + at * head_dim);
      }
    }
  }

  // A partial's channels are padded in front: a vector that overhangs a row of values then reads earlier bytes of the
  // same page, never past the pool.
  template <int Count>
  void multiply_values() const {
    const int head_dim = attention.head_dim, size = padded_head_dim(attention), end = end_page();
    for (int page = first_page(); page < end; ++page) {
      const uint16_t* values = pages[page] + kPageRows * head_dim - (size - head_dim);
      const uint16_t* next = page + 1 < end ? pages[page + 1] + kPageRows * head_dim : upcoming[0];
      // Unwritten rows are left out: 0 x NaN is NaN.
      const int depth = min(kPageRows, rows.end - page * kPageRows);
      for (int at = 0; at < size; at += kPanelWidth) {
        page_product<Count>(scores[0] + page * kPageRows, values + at, head_dim, depth, partials[0] + at,
                            page > first_page(), next + at * kPageRows);
      }
    }
  }
};

}  // namespace kvtide::KVTIDE_ISA
