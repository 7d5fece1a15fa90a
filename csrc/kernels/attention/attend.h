// Attention over pages, read in place.
//
// Each span of rows yields a partial: the weighted sum of its values, its highest score, and the sum of its weights.
// Partials are folded in order. A hidden row weighs exactly 0, so a query's result is the same to the bit whichever
// queries share its tile, and whichever task or thread takes a span.
#pragma once

#include "kernels/attention/coded_tile.h"
#include "kernels/attention/half_pages.h"

namespace kvtide::KVTIDE_ISA {

KVTIDE_INLINE uint16_t* page_at(const Attention& attention, int block, int kv_head) {
  return attention.pages + block * attention.block_stride + size_t(kv_head) * attention.format.bytes / 2;
}

inline bool rotate_and_store(const Attention& attention, int token, int kv_head, int slot) {
  const int size = attention.head_dim, group = attention.heads / attention.kv_heads;
  float* row = attention.qkv + token * attention.qkv_stride;
  const float query_scale = attention.query_scales[token];
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    rotate_head(attention, token, row + head * size, attention.query_gain, query_scale);
    if (attention.format.is_coded) stage_query(attention, token, head, row + head * size);
  }
  float *key = row + (attention.heads + kv_head) * size, *value = key + attention.kv_heads * size;
  rotate_head(attention, token, key, attention.key_gain, 1);
  uint16_t* page = page_at(attention, slot / kPageRows, kv_head);
  bool is_in_range = is_in_half_range(key, size) && is_in_half_range(value, size);
  if (attention.format.is_coded) {
    auto* bytes = reinterpret_cast<uint8_t*>(page);
    is_in_range &= store_coded_row(attention, token, kv_head, bytes, slot % kPageRows, key, value);
  } else {
    store_half_row(page, slot % kPageRows, size, key, value);
  }
  return is_in_range;
}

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

inline void write_head(const Attention& attention, int token, int head, float* __restrict total) {
  const int size = padded_head_dim(attention), head_dim = attention.head_dim;
  float* row = attention.mixed + token * attention.mixed_stride;
  float factor = 1 / total[size + 1];
  const float* channels = total + size - head_dim;
  if (attention.format.is_coded) {
    restore_head(attention, head / (attention.heads / attention.kv_heads), total, factor);
    channels = total, factor = 1;
  }
  int at = 0;
  for (; at + kLanes <= head_dim; at += kLanes) store(row + head * head_dim + at, load(channels + at) * factor);
  for (; at < head_dim; ++at) row[head * head_dim + at] = channels[at] * factor;
  if (head == attention.heads - 1) {
    for (size_t pad = attention.heads * head_dim; pad < attention.mixed_stride; ++pad) row[pad] = 0;
  }
}

KVTIDE_INLINE float* partial_at(const Attention& attention, const Query& query, int span, int head) {
  return attention.partials + (size_t(query.first_partial + span) * attention.heads + head) * attention.partial_stride;
}

// The rows that a query sees in a span, counted from the span's start.
KVTIDE_INLINE Rows visible_rows(const Attention& attention, const Query& query, int span) {
  const int end = query.end_row - span * kSpanRows;
  return {end > attention.window ? min(end - attention.window, kSpanRows) : 0, min(max(end, 0), kSpanRows)};
}

// Past the last page that the task needs, that page stands in.
inline void list_pages(const Attention& attention, const AttentionTask& task, int span, int kv_head,
                       const uint16_t** pages) {
  for (int page = 0; page < kSpanPages; ++page) {
    pages[page] = page_at(attention, task.blocks[min(span * kSpanPages + page, task.end_page - 1)], kv_head);
  }
}

// A thread most likely goes on with the task's next span, or else its next KV head, or else the next task.
inline void list_upcoming_pages(const Attention& attention, const AttentionTask& task, int span, int kv_head,
                                const uint16_t** pages) {
  if (span + 1 < task.end_span) return list_pages(attention, task, span + 1, kv_head, pages);
  const bool has_all_heads = attention.block_stride * 2 > size_t(attention.format.bytes);  // unlike a page list
  if (has_all_heads && kv_head + 1 < attention.kv_heads) {
    return list_pages(attention, task, task.first_span, kv_head + 1, pages);
  }
  const AttentionTask& next = task.next ? *task.next : task;
  list_pages(attention, next, next.first_span, has_all_heads ? 0 : kv_head, pages);
}

inline void load_query(const Attention& attention, int token, int head, float* target) {
  if (attention.format.is_coded) {
    const size_t bytes = attention.format.stored_dim * sizeof(float) + sizeof(StagedQuery);
    std::memcpy(target, staged_query(attention, token, head), bytes);
  } else {
    const float* row = attention.qkv + token * attention.qkv_stride;
    std::memcpy(target, row + head * attention.head_dim, attention.head_dim * sizeof(float));
  }
}

inline void attend(const Attention& attention, const AttentionTask& task, int kv_head, float* scratch) {
  const int group = attention.heads / attention.kv_heads, count = task.num_queries * group;
  const int size = padded_head_dim(attention);
  const bool is_whole = task.queries[0].first_partial < 0;
  auto* queries = reinterpret_cast<ScratchRow*>(scratch);
  ScratchRow *totals = queries + count, *scores = totals + count, *partials = scores + kTileRows;
  for (int index = 0; index < count; ++index) {
    load_query(attention, task.queries[index / group].token, kv_head * group + index % group, queries[index]);
    if (is_whole) clear_partial(totals[index], size);
  }

  const int tiles = (count + kTileRows - 1) / kTileRows, tile_rows = (count + tiles - 1) / tiles;
  for (int span = task.first_span; span < task.end_span; ++span) {
    const uint16_t *pages[kSpanPages], *upcoming[kSpanPages];
    list_pages(attention, task, span, kv_head, pages);
    list_upcoming_pages(attention, task, span, kv_head, upcoming);
    for (int first = 0; first < count; first += tile_rows) {
      const int members = min(tile_rows, count - first);
      Rows visible[kTileRows], any{kSpanRows, 0};
      const Query* query = task.queries + first / group;
      for (int member = 0, head = first % group; member < members; ++member) {
        const Rows rows = visible[member] = visible_rows(attention, *query, span);
        if (++head == group) head = 0, ++query;
        if (rows.first < rows.end) any = {min(any.first, rows.first), max(any.end, rows.end)};
      }
      if (any.end == 0) continue;
      const SpanTile tile{attention, kv_head, pages,           upcoming, span == 0,
                          any,       members, queries + first, scores,   partials};
      attention.format.is_coded ? CodedTile{tile}.score() : HalfTile{tile}.score();
      for (int member = 0; attention.scores && member < members; ++member) {
        float* target = attention.scores + (first + member) * attention.score_stride + span * kSpanRows;
        std::memcpy(target, scores[member], tile.end_page() * kPageRows * sizeof(float));
      }
      tile.weigh(visible);
      attention.format.is_coded ? CodedTile{tile}.mix() : HalfTile{tile}.mix();
      for (int member = 0, index = first; member < members; ++member, ++index) {
        if (visible[member].first >= visible[member].end) continue;
        if (is_whole) {
          fold(totals[index], partials[member], size);
        } else {
          float* target = partial_at(attention, task.queries[index / group], span, kv_head * group + index % group);
          std::memcpy(target, partials[member], (size + 2) * sizeof(float));
        }
      }
    }
  }
  for (int index = 0; is_whole && index < count; ++index) {
    write_head(attention, task.queries[index / group].token, kv_head * group + index % group, totals[index]);
  }
}

inline void fold_partials(const Attention& attention, const Query& query, int kv_head) {
  const int size = padded_head_dim(attention), group = attention.heads / attention.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    alignas(kLineBytes) ScratchRow total;
    clear_partial(total, size);
    for (int span = max(query.end_row - attention.window, 0) / kSpanRows; span * kSpanRows < query.end_row; ++span) {
      fold(total, partial_at(attention, query, span, head), size);
    }
    write_head(attention, query.token, head, total);
  }
}

}  // namespace kvtide::KVTIDE_ISA
