// Attention over pages, read in place.
#pragma once

#include "kernels/attention/coded_tile.h"
#include "kernels/attention/half_pages.h"
#include "kernels/attention/latent.h"
#include "kernels/attention/partials.h"
#include "kernels/attention/short_scores.h"
#include "kernels/attention/task_pages.h"

namespace kvtide::KVTIDE_ISA {

inline void load_query(const Attention& attention, int token, int head, float* target) {
  if (attention.format.is_coded) {
    const float* staged = staged_query(attention, token, head);
    const int size = attention.format.stored_dim;
    copy_floats(staged, size, target);
    store(target + size, load<StagedQuery>(staged + size));
  } else {
    copy_floats(attention.qkv + token * attention.qkv_stride + head * attention.head_dim, attention.head_dim, target);
  }
}

inline void attend(const Attention& attention, const AttentionTask& task, int kv_head, float* scratch) {
  if (attention.is_latent) return attend_latent(attention, task, scratch);
  const int group = attention.heads / attention.kv_heads, count = task.num_queries * group;
  const int size = padded_head_dim(attention);
  const bool is_whole = task.queries[0].first_partial < 0;
  auto* queries = reinterpret_cast<ScratchRow*>(scratch);
  ScratchRow *totals = queries + count, *scores = totals + count, *partials = scores + kTileRows;
  for (int index = 0; index < count; ++index) {
    load_query(attention, task.queries[index / group].token, kv_head * group + index % group, queries[index]);
    if (is_whole) clear_partial(totals[index], size);
  }
  ShortScores shorts(attention, queries, count, partials + kTileRows);

  const int tiles = (count + kTileRows - 1) / kTileRows, tile_rows = (count + tiles - 1) / tiles;
  // Integer products have no instructions to spare, so only their first tiles prefetch.
  const int fetching_tiles = attention.format.is_coded ? min(tiles, 2) : tiles;
  const int passes = fetching_tiles * (attention.format.is_coded ? (tile_rows - 1) / WideDot::kRows + 1 : 1);
  for (int span = task.first_span; span < task.end_span; ++span) {
    const uint16_t *pages[kSpanPages], *upcoming[kSpanPages];
    list_pages(attention, task, span, kv_head, pages);
    list_upcoming_pages(attention, task, span, kv_head, upcoming);
    const Rows seen = seen_rows(attention, task, span);
    if (seen.end == 0) continue;
    const int num_pages = (seen.end - 1) / kPageRows - seen.first / kPageRows + 1;
    const bool is_short = shorts.read_keys(pages, seen);  // then only the values' half of a pass prefetches
    ReadAhead ahead(upcoming, passes * num_pages / (is_short ? 2 : 1));
    CodedSpan coded;
    if (attention.format.is_coded) coded.read(attention, kv_head, pages, seen);
    for (int first = 0; first < count; first += tile_rows) {
      const int members = min(tile_rows, count - first);
      Rows visible[kTileRows], any{kSpanRows, 0};
      const Query* query = task.queries + first / group;
      for (int member = 0, head = first % group; member < members; ++member) {
        visible[member] = visible_rows(attention, *query, span);
        any = join(any, visible[member]);
        if (++head == group) head = 0, ++query;
      }
      if (any.end == 0) continue;
      const SpanTile tile{attention, kv_head, pages,           upcoming, span == 0,
                          any,       members, queries + first, scores,   partials};
      if (first >= fetching_tiles * tile_rows) ahead.stop();
      if (is_short) {
        shorts.score(tile, first);
      } else {
        attention.format.is_coded ? CodedTile{tile, coded}.score(ahead) : HalfTile{tile}.score(ahead);
      }
      tile.keep_scores(first, span);
      tile.weigh([&](int member) { return visible[member]; });
      attention.format.is_coded ? CodedTile{tile, coded}.mix(ahead) : HalfTile{tile}.mix(ahead);
      for (int member = 0, index = first; member < members; ++member, ++index) {
        if (visible[member].first >= visible[member].end) continue;
        hand_in(attention, task.queries[index / group], span, kv_head * group + index % group, partials[member],
                totals[index]);
      }
    }
  }
  for (int index = 0; is_whole && index < count; ++index) {
    write_head(attention, task.queries[index / group].token, kv_head * group + index % group, totals[index]);
  }
}

}  // namespace kvtide::KVTIDE_ISA
