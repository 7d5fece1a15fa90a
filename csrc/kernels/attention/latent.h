// Latent attention: every head multiplies both a row's key and its value, in the scores and again in the mix.
//
// So half of the products want a page in the order in which it does not lie. But all heads share the rows, which makes
// it cheap to unpack them to floats, in either order, and then take tiles of heads through them.
#pragma once

#include "kernels/attention/page_squares.h"
#include "kernels/attention/partials.h"
#include "kernels/attention/task_pages.h"

namespace kvtide::KVTIDE_ISA {

// For each of `count` rows, target[:32] += scalars[:depth] x square[:depth].
inline void add_square_products(const float* scalars, const Square& square, int depth, int count, float* target) {
  const int tiles = (count + kTileRows - 1) / kTileRows, tile_rows = (count + tiles - 1) / tiles;
  for (int first = 0; first < count; first += tile_rows) {
    with_rows(min(tile_rows, count - first), [&]<int Count>() {
      for (int column = 0; column < kGroup; column += kPanelWidth) {
        float* own = target + first * kAttentionStride + column;
        Pair sums[Count];
        load_sums(sums, own);
#pragma GCC unroll 2
        for (int at = 0; at < depth; ++at) {
          add_outer_product<kAttentionStride>(sums, scalars + first * kAttentionStride + at,
                                              {load(&square[at][column]), load(&square[at][column + kLanes])});
        }
        store_sums(own, sums);
      }
    });
  }
}

// It has all of a task's heads. Its queries and partials are those for the keys, then as many for the values.
struct LatentTile : SpanTile {
  void score() const {
    const int size = padded_head_dim(attention), share = attention.format.bytes / (size / kGroup);
    alignas(kLineBytes) Square square, transposed;
    for (int page = first_page(); page < end_page(); ++page) {
      const PageSquares squares = open(page);
      const auto* next = reinterpret_cast<const uint8_t*>(page + 1 < end_page() ? pages[page + 1] : upcoming[0]);
      for (int index = 0; index < count; ++index) std::memset(scores[index] + page * kPageRows, 0, sizeof square[0]);
      for (int first = 0; first < size; first += kGroup, next += share) {
        for (int at = 0; at < share; at += kLineBytes) prefetch_far(next + at);
        squares.read_keys(first, square);
        add_square_products(queries[0] + first, square, kGroup, count, scores[0] + page * kPageRows);
        squares.read_values(first, square);
        transpose(square, transposed);
        add_square_products(queries[count] + first, transposed, kGroup, count, scores[0] + page * kPageRows);
      }
    }
  }

  void mix() const {
    const int size = padded_head_dim(attention);
    alignas(kLineBytes) Square square, transposed;
    for (int index = 0; index < count; ++index) {
      std::memset(partials[index], 0, size * sizeof(float));
      std::memcpy(partials[count + index], partials[index], (size + 2) * sizeof(float));
    }
    for (int page = first_page(); page < end_page(); ++page) {
      const PageSquares squares = open(page);
      const float* weights = scores[0] + page * kPageRows;
      for (int first = 0; first < size; first += kGroup) {
        squares.read_keys(first, square);
        transpose(square, transposed);
        add_square_products(weights, transposed, written_rows(page), count, partials[0] + first);
        squares.read_values(first, square);
        add_square_products(weights, square, written_rows(page), count, partials[count] + first);
      }
    }
  }

 private:
  int written_rows(int page) const { return min(kPageRows, rows.end - page * kPageRows); }
  PageSquares open(int page) const {
    return {attention, 0, pages[page], written_rows(page), is_first_span && page == 0};
  }
};

// Padded, and in the space in which PageSquares gives the rows.
inline void load_latent_query(const Attention& attention, int token, int head, float* target) {
  const int size = padded_head_dim(attention), head_dim = attention.head_dim;
  std::memset(target + head_dim, 0, (size - head_dim) * sizeof(float));
  std::memcpy(target, attention.qkv + token * attention.qkv_stride + head * head_dim, head_dim * sizeof(float));
  if (!attention.format.is_coded) return;
  const HeadProfile profile(attention, 0);
  enter_query(target, head % 2 ? profile.value_scales : profile.key_scales, size, target);
}

inline void attend_latent(const Attention& attention, const AttentionTask& task, float* scratch) {
  const int group = attention.heads / 2, count = task.num_queries * group;
  const bool is_whole = task.queries[0].first_partial < 0;
  auto* queries = reinterpret_cast<ScratchRow*>(scratch);
  ScratchRow *totals = queries + 2 * count, *partials = totals + 2 * count, *scores = partials + 2 * count;
  const auto query_of = [&](int index) -> const Query& { return task.queries[index % count / group]; };
  const auto head_of = [&](int index) { return 2 * (index % group) + index / count; };
  for (int index = 0; index < 2 * count; ++index) {
    load_latent_query(attention, query_of(index).token, head_of(index), queries[index]);
    if (is_whole) clear_partial(totals[index], padded_head_dim(attention));
  }

  for (int span = task.first_span; span < task.end_span; ++span) {
    const uint16_t *pages[kSpanPages], *upcoming[kSpanPages];
    list_pages(attention, task, span, 0, pages);
    list_upcoming_pages(attention, task, span, 0, upcoming);
    const Rows any = seen_rows(attention, task, span);
    if (any.end == 0) continue;
    const SpanTile tile{attention, 0, pages, upcoming, span == 0, any, count, queries, scores, partials};
    LatentTile{tile}.score();
    tile.keep_scores(0, span);
    tile.weigh([&](int index) { return visible_rows(attention, task.queries[index / group], span); });
    LatentTile{tile}.mix();
    for (int index = 0; index < 2 * count; ++index) {
      const Rows rows = visible_rows(attention, query_of(index), span);
      if (rows.first < rows.end)
        hand_in(attention, query_of(index), span, head_of(index), partials[index], totals[index]);
    }
  }
  for (int index = 0; is_whole && index < 2 * count; ++index) {
    write_head(attention, query_of(index).token, head_of(index), totals[index]);
  }
}

}  // namespace kvtide::KVTIDE_ISA
