// Scores of float16 pages by 16-bit integer products, for tasks with queries enough to pay for converting the keys.
// It takes only numbers that lie on their grids, so it gives the very bits that floats would.
#pragma once

#include "kernels/attention/grid.h"
#include "kernels/attention/read_ahead.h"
#include "kernels/attention/span_tile.h"

namespace kvtide::KVTIDE_ISA {

// Turns a vector in each lane into 16-bit numbers of steps, and notes the lanes that lose anything by it.
struct ShortPacker {
  Floats steps, rounders;
  Ints misses;

  explicit ShortPacker(Floats squares)
      : steps(grid_steps(squares * kReaderMargin)), rounders(steps * kRounder), misses(~(squares < 0x1p100f)) {}

  KVTIDE_INLINE Words pack(Floats low, Floats high) {
    const Floats first = low + rounders, second = high + rounders;
    misses |= (first - rounders != low) | (second - rounders != high);
    return (Words(first) & 0xffff) | Words(second) << 16;
  }
};

// A word holds channels i and half + i, of a query or of a key.
class ShortScores {
 public:
  // `scratch` has a row for each query, then kShortKeyRows.
  ShortScores(const Attention& attention, const ScratchRow* queries, int count, ScratchRow* scratch)
      : half_(attention.head_dim / 2), queries_(scratch), keys_(scratch[count]) {
    is_usable_ = attention.has_grids && kMinShortQueries && count >= kMinShortQueries;
    for (int index = 0; is_usable_ && index < count; ++index) is_usable_ = read_query(queries[index], queries_[index]);
  }

  // Whether `score` can serve these rows. A lossy tier, for one, returns keys that are on no grid.
  bool read_keys(const uint16_t* const* pages, Rows rows) {
    if (!is_usable_) return false;
    for (int row = rows.first & -kPageRows; row < rows.end; row += kPageRows) {
      if (!read_page(pages[row / kPageRows], row, rows)) return false;
    }
    return true;
  }

  // The tile's queries are the task's from `first` on.
  void score(const SpanTile& tile, int first) const {
    with_rows(tile.count, [&]<int Count>() {
      if constexpr (kMinShortQueries > 0) multiply<Count>(tile, queries_[first]);
    });
  }

 private:
  // Its step follows its words.
  bool read_query(const float* query, float* target) const {
    ShortPacker packer(splat(squared_length(query, 2 * half_)));
    for (int at = 0; at < half_; at += kLanes) {
      const Ints is_own = lane_numbers() + at < half_;
      const Floats low = load(query + at), high = load(query + half_ + at);
      store(target + at, packer.pack(is_own ? low : Floats{}, is_own ? high : Floats{}));
    }
    target[half_] = packer.steps[0];
    return sum_across(packer.misses)[0] == 0;
  }

  // Keys lie in panels, as a matrix does: a pair of vectors for each word, then one of steps.
  float* panel(int row) const { return keys_ + row * (half_ + 1); }

  bool read_page(const uint16_t* page, int first_row, Rows rows) {
    constexpr int kVectors = kPageRows / kLanes;
    const int half = half_;
    Floats squares[kVectors] = {};
    for (const uint16_t *at = page, *end = page + half * kPageRows; at < end; at += kPageRows) {
      KVTIDE_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        const Floats low = load_halves(at + part * kLanes), high = load_halves(at + half * kPageRows + part * kLanes);
        squares[part] += fma(low, low, high * high);
      }
    }
    Ints misses{};
    for (int part = 0; part < kVectors; ++part) {
      const Ints places = lane_numbers() + first_row + part * kLanes;
      const Ints is_seen = places >= rows.first && places < rows.end;  // other rows may hold anything
      const uint16_t* source = page + part * kLanes;
      float* target = panel(first_row + part / 2 * kPanelWidth) + part % 2 * kLanes;
      ShortPacker packer(squares[part]);
      for (int at = 0; at < half; ++at, source += kPageRows, target += kPanelWidth) {
        store(target, Ints(packer.pack(load_halves(source), load_halves(source + half * kPageRows))) & is_seen);
      }
      store(target, packer.steps);
      misses |= packer.misses & is_seen;
    }
    return sum_across(misses)[0] == 0;
  }

  // `Sum` is a parameter so that only x86 needs `add_short_pairs`.
  template <int Count, class Sum = Ints>
  __attribute__((noinline)) void multiply(const SpanTile& tile, const float* queries) const {
    const int half = half_, end = tile.end_page() * kPageRows;
    const float* keys = panel(tile.first_page() * kPageRows);
    for (int row = tile.first_page() * kPageRows; row < end; row += kPanelWidth, keys += kPanelWidth) {
      Sum sums[Count][2] = {};
      const float* words = queries;
      do {
        const Sum first = opaque(load<Sum>(keys)), second = opaque(load<Sum>(keys + kLanes));
        KVTIDE_UNROLL
        for (int index = 0; index < Count; ++index) {
          const Sum word = splat(load<int32_t>(words + index * kAttentionStride));
          sums[index][0] = add_short_pairs(sums[index][0], first, word);
          sums[index][1] = add_short_pairs(sums[index][1], second, word);
        }
        keys += kPanelWidth;
      } while (++words < queries + half);
      const Pair steps{load(keys), load(keys + kLanes)};
      float* scores = tile.scores[0] + row;
      KVTIDE_UNROLL
      for (int index = 0; index < Count; ++index, scores += kAttentionStride) {
        const float step = words[index * kAttentionStride];
        store(scores, __builtin_convertvector(sums[index][0], Floats) * (steps.first * step));
        store(scores + kLanes, __builtin_convertvector(sums[index][1], Floats) * (steps.second * step));
      }
    }
  }

  const int half_;
  ScratchRow* const queries_;
  float* const keys_;
  bool is_usable_;
};

}  // namespace kvtide::KVTIDE_ISA
