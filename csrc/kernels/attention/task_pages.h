// Which rows and pages a task reads.
#pragma once

#include "kernels/attention/span_tile.h"

namespace kvtide::KVTIDE_ISA {

KVTIDE_INLINE uint16_t* page_at(const Attention& attention, int block, int kv_head) {
  return attention.pages + block * attention.block_stride + size_t(kv_head) * attention.format.bytes / 2;
}

// The rows that a query sees in a span, counted from the span's start.
KVTIDE_INLINE Rows visible_rows(const Attention& attention, const Query& query, int span) {
  const int end = query.end_row - span * kSpanRows;
  return {end > attention.window ? min(end - attention.window, kSpanRows) : 0, min(max(end, 0), kSpanRows)};
}

// Those that any of the task's queries sees. If none, they end at 0.
inline Rows seen_rows(const Attention& attention, const AttentionTask& task, int span) {
  Rows any{kSpanRows, 0};
  for (int at = 0; at < task.num_queries; ++at) any = join(any, visible_rows(attention, task.queries[at], span));
  return any;
}

// Outside the pages that the task needs, the nearest of those stands in.
inline void list_pages(const Attention& attention, const AttentionTask& task, int span, int kv_head,
                       const uint16_t** pages) {
  for (int page = 0; page < kSpanPages; ++page) {
    const int needed = min(max(span * kSpanPages + page, task.first_page), task.end_page - 1);
    pages[page] = page_at(attention, task.blocks[needed], kv_head);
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

}  // namespace kvtide::KVTIDE_ISA
