// Each span of rows yields a partial: the weighted sum of its values, its highest score, and the sum of its weights.
// Partials are folded in order. A hidden row weighs exactly 0, so a query's result is the same to the bit whichever
// queries share its tile, and whichever task or thread takes a span.
#pragma once

#include "kernels/attention/coded_rows.h"
#include "kernels/attention/span_tile.h"

namespace kvtide::KVTIDE_ISA {

inline void clear_partial(float* partial, int size) {
  for (int at = 0; at < size; at += kLanes) store(partial + at, Floats{});
  partial[size] = -kInfinity;
  partial[size + 1] = 0;
}

inline void fold(float* total, const float* partial, int size) {
  const float highest = max(total[size], partial[size]);
  const Floats weights = exp2((lane_numbers() == 0 ? splat(total[size]) : splat(partial[size])) - highest);
  const Floats old_weight = splat(weights[0]), new_weight = splat(weights[1]);
  for (int at = 0; at < size; at += kLanes) {
    store(total + at, fma(load(total + at), old_weight, load(partial + at) * new_weight));
  }
  total[size] = highest;
  total[size + 1] = total[size + 1] * old_weight[0] + partial[size + 1] * new_weight[0];
}

// Beside the weights of scores whose highest is given.
inline float sink_weight(float sink, float highest) { return exp2(splat(min(sink * kLog2E - highest, 100.0f)))[0]; }

inline void write_head(const Attention& attention, int token, int head, float* __restrict total) {
  const int size = padded_head_dim(attention), head_dim = attention.head_dim;
  float* row = attention.mixed + token * attention.mixed_stride;
  const float sum = total[size + 1];
  const float sink = attention.sinks ? sink_weight(attention.sinks[head >> attention.is_latent], total[size]) : 0;
  float factor = 1 / (sum + sink);
  const float* channels = attention.is_latent ? total : total + size - head_dim;
  if (attention.format.is_coded) {
    const HeadProfile profile(attention, head / (attention.heads / attention.kv_heads));
    if (attention.is_latent) {  // its rows were unpacked with their centres
      restore_head(profile, head % 2 ? profile.value_scales : profile.key_scales, total, factor, 0);
    } else {
      restore_head(profile, profile.value_scales, total, factor, sink == 0 ? 1 : sum * factor);
    }
    channels = total, factor = 1;
  }
  int at = 0;
  for (; at + kLanes <= head_dim; at += kLanes) store(row + head * head_dim + at, load(channels + at) * factor);
  for (; at < head_dim; ++at) row[head * head_dim + at] = channels[at] * factor;
  if (head == attention.heads - 1) {
    for (size_t pad = attention.heads * head_dim; pad < attention.mixed_stride; ++pad) row[pad] = 0;
  }
}

KVTIDE_INLINE int first_span(const Attention& attention, const Query& query) {
  return max(query.end_row - attention.window, 0) / kSpanRows;
}

KVTIDE_INLINE float* partial_at(const Attention& attention, const Query& query, int span, int head) {
  const size_t partial = query.first_partial + span - first_span(attention, query);
  return attention.partials + (partial * attention.heads + head) * attention.partial_stride;
}

// `total` serves a query whose task takes all its spans.
KVTIDE_INLINE void hand_in(const Attention& attention, const Query& query, int span, int head, const float* partial,
                           float* total) {
  const int size = padded_head_dim(attention);
  if (query.first_partial < 0) return fold(total, partial, size);
  copy_floats(partial, size + 2, partial_at(attention, query, span, head));
}

inline void fold_partials(const Attention& attention, const Query& query, int kv_head) {
  const int size = padded_head_dim(attention), group = attention.heads / attention.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    alignas(kLineBytes) ScratchRow total;
    clear_partial(total, size);
    for (int span = first_span(attention, query); span * kSpanRows < query.end_row; ++span) {
      fold(total, partial_at(attention, query, span, head), size);
    }
    write_head(attention, query.token, head, total);
  }
}

}  // namespace kvtide::KVTIDE_ISA
