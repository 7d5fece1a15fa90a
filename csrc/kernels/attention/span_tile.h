// One tile of query heads against one span of one KV head: what all pool formats share.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

using ScratchRow = float[kAttentionStride];

// A pair of vectors from each of some scratch rows.
template <int Count>
KVTIDE_INLINE void load_sums(Pair (&sums)[Count], const float* source) {
  KVTIDE_UNROLL
  for (int row = 0; row < Count; ++row, source += kAttentionStride) sums[row] = {load(source), load(source + kLanes)};
}

template <int Count>
KVTIDE_INLINE void store_sums(float* target, const Pair (&sums)[Count]) {
  KVTIDE_UNROLL
  for (int row = 0; row < Count; ++row, target += kAttentionStride) {
    store(target, sums[row].first);
    store(target + kLanes, sums[row].second);
  }
}

KVTIDE_INLINE const uint8_t* bytes(const uint16_t* page) { return reinterpret_cast<const uint8_t*>(page); }

struct Rows {
  int first, end;
};

KVTIDE_INLINE Rows join(Rows all, Rows more) {
  return more.first < more.end ? Rows{min(all.first, more.first), max(all.end, more.end)} : all;
}

// Partials have whole groups of channels. The highest score and the sum of weights follow them.
KVTIDE_INLINE int padded_head_dim(const Attention& attention) {
  return (attention.head_dim + kGroup - 1) / kGroup * kGroup;
}

struct SpanTile {
  const Attention& attention;
  int kv_head;
  const uint16_t* const* pages;     // the span's
  const uint16_t* const* upcoming;  // those of the span that this thread most likely reads next
  bool is_first_span;
  Rows rows;  // that any of the queries sees
  int count;  // of queries
  const ScratchRow* queries;
  ScratchRow* scores;
  ScratchRow* partials;

  int first_page() const { return rows.first / kPageRows; }
  int end_page() const { return (rows.end + kPageRows - 1) / kPageRows; }

  // For the observers. The tile's queries are the task's from `first` on.
  void keep_scores(int first, int span) const {
    for (int index = 0; attention.scores && index < count; ++index) {
      float* target = attention.scores + (first + index) * attention.score_stride + span * kSpanRows;
      std::memcpy(target, scores[index], end_page() * kPageRows * sizeof(float));
    }
  }

  // Turns scores into weights. Hidden slots may hold anything, so they are overwritten, not multiplied.
  template <class Visible>
  void weigh(const Visible& visible_to) const {
    const int first = first_page() * kPageRows, end = end_page() * kPageRows, size = padded_head_dim(attention);
    // In two passes over the queries, so that none waits for its own maximum.
    for (int index = 0; index < count; ++index) {
      float* row = scores[index];
      const Rows visible = visible_to(index);
      const auto hide = [](Floats) { return splat(-kInfinity); };
      change(row, {first, min(visible.first, end)}, hide);
      change(row, {max(visible.end, first), end}, hide);
      Pair peaks{splat(-kInfinity), splat(-kInfinity)};
      for (const float *at = row + first, *stop = row + end; at < stop; at += kPageRows) {
        KVTIDE_UNROLL
        for (int part = 0; part < kPageRows; part += kPanelWidth) {
          peaks = {max(peaks.first, load(at + part)), max(peaks.second, load(at + part + kLanes))};
        }
      }
      partials[index][size] = max_across(max(peaks.first, peaks.second))[0];
    }
    attention.may_round ? exponentiate<true>() : exponentiate<false>();
  }

  template <bool IsQuick>
  KVTIDE_INLINE void exponentiate() const {
    const int first = first_page() * kPageRows, end = end_page() * kPageRows, size = padded_head_dim(attention);
    for (int index = 0; index < count; ++index) {
      float* row = scores[index];
      const Floats highest = splat(partials[index][size]);
      const auto weight = [&](int at) __attribute__((always_inline)) {
        return IsQuick ? quick_exp2(load(row + at) - highest) : exp2(load(row + at) - highest);
      };
      Floats total{};
      for (int at = first; at < end; at += kPanelWidth) {
        const Pair weights{weight(at), weight(at + kLanes)};
        store(row + at, weights.first);
        store(row + at + kLanes, weights.second);
        total += weights.first + weights.second;
      }
      partials[index][size + 1] = sum_across(total)[0];
    }
  }

  template <class Change>
  static KVTIDE_INLINE void change(float* row, Rows some, const Change& changed) {
    if (some.first >= some.end) return;
    const auto change_part = [&](int at) {
      const Ints places = lane_numbers() + at;
      store(row + at, places >= some.first && places < some.end ? changed(load(row + at)) : load(row + at));
    };
    int at = some.first & -kLanes;
    if (at < some.first) change_part(at), at += kLanes;
#pragma GCC unroll 4
    for (; at + kLanes <= some.end; at += kLanes) store(row + at, changed(load(row + at)));
    if (at < some.end) change_part(at);
  }
};

}  // namespace kvtide::KVTIDE_ISA
