// Reads quantized pages. Both products are in integers: the codes as they lie, and queries or weights at 16 bits.
//
// Any bytes decode to finite numbers, so an unwritten row needs no more care than its weight of 0.
#pragma once

#include "kernels/attention/coded_span.h"
#include "kernels/attention/read_ahead.h"

namespace kvtide::KVTIDE_ISA {

template <int Count>
struct WideSums {
  WideDot::Sum first[Count] = {}, second[Count] = {};

  // Adds, for each row, its next four scalars times each lane's four codes. The codes are bit fields of the bytes.
  template <int Bits, int FirstShift, int SecondShift, int Part = 0>
  KVTIDE_INLINE void add(const float* scalars, const uint8_t* first_bytes, const uint8_t* second_bytes) {
    const auto first_codes = WideDot::codes<Part, Bits, FirstShift>(load<Words>(first_bytes));
    const auto second_codes = WideDot::codes<Part, Bits, SecondShift>(load<Words>(second_bytes));
    KVTIDE_UNROLL
    for (int row = 0; row < Count; ++row) {
      first[row] = WideDot::add<Part>(first[row], first_codes, scalars + row * kAttentionStride);
      second[row] = WideDot::add<Part>(second[row], second_codes, scalars + row * kAttentionStride);
    }
    if constexpr (Part + 1 < WideDot::kParts) {
      add<Bits, FirstShift, SecondShift, Part + 1>(scalars, first_bytes, second_bytes);
    }
  }
};

struct CodedTile : SpanTile {
  static constexpr int kVectorBytes = 4 * kLanes;

  const CodedSpan& span;

  void score(ReadAhead& ahead) const {
    float shifts[kTileRows];  // adding -0 changes no number
    for (int index = 0; index < count; ++index) {
      shifts[index] = span.has_one_centre ? multiply_query(index, span.first_centre) : -0.0f;
    }
    in_batches(attention.format.keys, ahead, [&]<int Count, int Bits>(int index, auto own) {
      return multiply_keys<Count, Bits>(index, shifts + index, own);
    });
    if (!span.has_one_centre) add_centres();
    if (has_fine(attention.format.keys)) add_fine_keys();
  }

  void mix(ReadAhead& ahead) const {
    const int first = first_page() * kPageRows, end = end_page() * kPageRows, size = attention.format.stored_dim;
    const PageSide& side = attention.format.values;
    const float *steps = span.values.steps, *offsets = span.values.offsets;
    float peaks[kTileRows];
    for (int index = 0; index < count; ++index) {
      float* weights = scores[index];
      Pair peak{};
      for (int at = first; at < end; at += kPanelWidth) {
        const Pair scaled{load(weights + at) * load(steps + at),
                          load(weights + at + kLanes) * load(steps + at + kLanes)};
        store(weights + at, scaled.first);
        store(weights + at + kLanes, scaled.second);
        peak = {max(peak.first, scaled.first), max(peak.second, scaled.second)};
      }
      peaks[index] = max_across(max(peak.first, peak.second))[0];
      for (int at = 0; at < size; at += kLanes) store(partials[index] + at, Floats{});
    }
    if (has_fine(side)) add_fine_values();
    Rounding roundings[kTileRows];
    for (int index = 0; index < count; ++index) {
      roundings[index] =
          round_scalars(scores[index], first, end, peaks[index], [&](int at) { return load(offsets + at); });
    }
    in_batches(side, ahead, [&]<int Count, int Bits>(int index, auto own) {
      return multiply_values<Count, Bits>(index, roundings + index, own);
    });
  }

 private:
  StagedQuery query(int index) const { return load<StagedQuery>(queries[index] + attention.format.stored_dim); }
  bool has_fine(const PageSide& side) const { return side.bits == 4 && is_first_span && rows.first < kFineRows; }

  // Calls body<queries, bits>(first query, read-ahead) for as many queries at a time as have registers.
  template <class Body>
  KVTIDE_INLINE void in_batches(const PageSide& side, ReadAhead& ahead, const Body& body) const {
    for (int index = 0; index < count; index += WideDot::kRows) {
      with_rows<WideDot::kRows>(min(count - index, WideDot::kRows), [&]<int Count>() {
        const auto call = [&](auto own) {
          return side.bits == 8 ? body.template operator()<Count, 8>(index, own)
                                : body.template operator()<Count, 4>(index, own);
        };
        if constexpr (Count == WideDot::kRows) {  // fewer are too rare for a second kernel
          if (ahead.is_stopped()) return void(call(NoReadAhead{}));
        }
        ahead = call(ahead);
      });
    }
  }

  // `shifts` are added to the queries' scores. This pass also brings the values to the first-level cache.
  template <int Count, int Bits, class Ahead>
  __attribute__((noinline)) Ahead multiply_keys(int index, const float* shifts, Ahead ahead) const {
    const int width = attention.format.keys.row_bytes, size = attention.format.stored_dim;
    const float* scalars = queries[index];
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      const uint8_t* soon = bytes(page + 1 < end ? pages[page + 1] : upcoming[0]) + attention.format.keys.codes;
      const uint8_t* values = bytes(pages[page]) + attention.format.values.codes;
      ahead.template advance<2 * kPageRows * kHeaderBytes>();
      for (int first_row = 0; first_row < kPageRows; first_row += kPanelWidth) {
        const uint8_t* codes = bytes(pages[page]) + 2 * kPageRows * kHeaderBytes + 4 * first_row;
        WideSums<Count> sums;
        for (int at = 0; at < width; at += 4, codes += 4 * kPageRows) {
          ahead.template advance<2 * kVectorBytes>();
          if constexpr (Ahead::kFetches) prefetch_on<2 * kVectorBytes>(soon), prefetch_on<2 * kVectorBytes>(values);
          sums.template add<Bits, 0, 0>(scalars + at, codes, codes + kVectorBytes);
          if constexpr (Bits == 4) sums.template add<4, 4, 4>(scalars + width + at, codes, codes + kVectorBytes);
        }
        const int first = page * kPageRows + first_row;
        const float *steps = span.keys.steps + first, *offsets = span.keys.offsets + first;
        float* target = scores[index] + first;
        KVTIDE_UNROLL
        for (int row = 0; row < Count; ++row, target += kAttentionStride) {
          const Rounding rounding = load<Rounding>(scalars + row * kAttentionStride + size);
          const Floats total = splat(rounding.total), step = splat(rounding.step), shift = splat(shifts[row]);
          const auto finish = [&](WideDot::Sum sum, int at) {
            store(target + at, fma(load(offsets + at), total, WideDot::finish(sum)) * step * load(steps + at) + shift);
          };
          finish(sums.first[row], 0), finish(sums.second[row], kLanes);
        }
      }
    }
    return ahead;
  }

  // A span's sums fit 32 bits: 256 rows x 255 x kMaxWideScalar.
  template <int Count, int Bits, class Ahead>
  __attribute__((noinline)) Ahead multiply_values(int index, const Rounding* roundings, Ahead ahead) const {
    constexpr int kColumns = kLanes * Bits / 4;  // bytes of a row that one pass takes
    const int width = attention.format.values.row_bytes, start = attention.format.values.codes;
    for (int column = 0; column < width; column += kColumns) {
      WideSums<Count> sums;
      for (int page = first_page(), end = end_page(); page < end; ++page) {
        const uint8_t* codes = bytes(pages[page]) + start + 4 * column;
        const float* scalars = scores[index] + page * kPageRows;
        for (int at = 0; at < kPageRows; at += 4, codes += 4 * width) {
          ahead.template advance<4 * kColumns>();
          sums.template add<Bits, 0, Bits % 8>(scalars + at, codes, Bits == 8 ? codes + kVectorBytes : codes);
        }
      }
      float *first = partials[index] + column, *second = first + (Bits == 8 ? kLanes : width);
      KVTIDE_UNROLL
      for (int row = 0; row < Count; ++row, first += kAttentionStride, second += kAttentionStride) {
        const auto [step, total] = roundings[row];
        store(first, fma(WideDot::finish(sums.first[row]) + total, splat(step), load(first)));
        store(second, fma(WideDot::finish(sums.second[row]) + total, splat(step), load(second)));
      }
    }
    return ahead;
  }

  float multiply_query(int index, const float* key) const {
    const float* plain = query(index).plain;
    Floats sum{};
    for (int first = 0, size = attention.format.stored_dim; first < size; first += kGroup) {
      KVTIDE_UNROLL
      for (int at = 0; at < kGroup; at += kLanes) sum = fma(load(plain + first + at), load(key + first + at), sum);
    }
    return sum_across(sum)[0];
  }

  // Adds each query's product with `part` of a key to the scores of some rows.
  void add_to_scores(const float* part, Rows some) const {
    for (int index = 0; index < count; ++index) {
      change(scores[index], some, [sum = splat(multiply_query(index, part))](Floats old) { return old + sum; });
    }
  }

  // A compacted span has a few runs of rows, each with its centre.
  void add_centres() const {
    const HeadProfile profile(attention, kv_head);
    for (int first = rows.first, end; first < rows.end; first = end) {
      end = span.end_of_run({first, rows.end});
      alignas(kLineBytes) HeadRow centre;
      profile.key_centre(span.anchor(first), centre);
      add_to_scores(centre, {first, end});
    }
  }

  void read_fine(const PageSide& side, int row, float* target) const {
    decode_fine(bytes(pages[0]) + side.fine + row * side.row_bytes, side.row_bytes, target);
  }

  void add_fine_keys() const {
    const HeadProfile profile(attention, kv_head);
    for (int row = rows.first; row < min(kFineRows, rows.end); ++row) {
      alignas(kLineBytes) HeadRow fine;
      read_fine(attention.format.keys, row, fine);
      rotate_channels(fine, profile.size);
      const float step = span.keys.steps[row];
      for (int at = 0; at < profile.size; at += kLanes) {
        store(fine + at, load(fine + at) * step / load(profile.key_scales + at));
      }
      add_to_scores(fine, {row, row + 1});
    }
  }

  void add_fine_values() const {
    for (int row = rows.first; row < min(kFineRows, rows.end); ++row) {
      alignas(kLineBytes) HeadRow fine;
      read_fine(attention.format.values, row, fine);
      for (int index = 0, size = attention.format.stored_dim; index < count; ++index) {
        const Floats weight = splat(scores[index][row]);
        for (int at = 0; at < size; at += kLanes) {
          store(partials[index] + at, fma(weight, load(fine + at), load(partials[index] + at)));
        }
      }
    }
  }
};

}  // namespace kvtide::KVTIDE_ISA
