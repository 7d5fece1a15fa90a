// Reads quantized pages. Both products are in integers: the codes as they lie, and queries or weights at 16 bits.
//
// Any bytes decode to finite numbers, so an unwritten row needs no more care than its weight of 0.
#pragma once

#include "kernels/attention/coded_rows.h"
#include "kernels/attention/span_tile.h"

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

  void score() const {
    in_batches(attention.format.keys, [&]<int Count, int Bits>(int index) { multiply_keys<Count, Bits>(index); });
    add_centres();
    if (has_fine(attention.format.keys)) add_fine_keys();
  }

  void mix() const {
    const int first = first_page() * kPageRows, end = end_page() * kPageRows, size = attention.format.stored_dim;
    const PageSide& side = attention.format.values;
    alignas(kLineBytes) float steps[kSpanRows], offsets[kSpanRows];
    for (int row = first, bits = side.bits; row < end; row += kPageRows) {
      const uint8_t* headers = header(row) + side.headers;
      KVTIDE_UNROLL
      for (int at = 0; at < kPageRows; at += kLanes) {
        const Words words = load<Words>(headers + at * kHeaderBytes);
        store(steps + row + at, step_sizes(words));
        store(offsets + row + at, code_offsets(words, bits));
      }
    }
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
    in_batches(side, [&]<int Count, int Bits>(int index) { multiply_values<Count, Bits>(index, roundings + index); });
  }

 private:
  const uint8_t* header(unsigned row) const { return bytes(pages[row / kPageRows]) + row % kPageRows * kHeaderBytes; }
  uint32_t anchor(int row) const { return load<uint32_t>(header(row)) >> kAnchorShift; }
  StagedQuery query(int index) const { return load<StagedQuery>(queries[index] + attention.format.stored_dim); }
  bool has_fine(const PageSide& side) const { return side.bits == 4 && is_first_span && rows.first < kFineRows; }

  // Calls body<queries, bits>(first query) for as many queries at a time as have registers.
  template <class Body>
  KVTIDE_INLINE void in_batches(const PageSide& side, const Body& body) const {
    for (int index = 0; index < count; index += WideDot::kRows) {
      with_rows<WideDot::kRows>(min(count - index, WideDot::kRows), [&]<int Count>() {
        side.bits == 8 ? body.template operator()<Count, 8>(index) : body.template operator()<Count, 4>(index);
      });
    }
  }

  // A quantized page is read too soon for memory to deliver the next, so each prefetches its like in the next span
  // to the second-level cache. The keys' pass brings what is read next to the first.
  template <int Size, bool IsNear = false>
  static KVTIDE_INLINE void prefetch(const uint8_t*& next) {
    KVTIDE_UNROLL
    for (int at = 0; at < Size; at += kLineBytes) IsNear ? prefetch_near(next + at) : prefetch_far(next + at);
    next += Size;
  }

  template <int Count, int Bits>
  __attribute__((noinline)) void multiply_keys(int index) const {
    const int width = attention.format.keys.row_bytes, size = attention.format.stored_dim;
    const float* scalars = queries[index];
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      const uint8_t* next = bytes(upcoming[page]);
      const uint8_t* soon = bytes(page + 1 < end ? pages[page + 1] : upcoming[0]);
      prefetch<2 * kPageRows * kHeaderBytes>(next);
      prefetch<2 * kPageRows * kHeaderBytes, true>(soon);
      const uint8_t* values = bytes(pages[page]) + attention.format.values.codes;
      for (int first_row = 0; first_row < kPageRows; first_row += kPanelWidth) {
        const uint8_t* headers = bytes(pages[page]) + first_row * kHeaderBytes;
        const uint8_t* codes = bytes(pages[page]) + 2 * kPageRows * kHeaderBytes + 4 * first_row;
        WideSums<Count> sums;
        for (int at = 0; at < width; at += 4, codes += 4 * kPageRows) {
          prefetch<2 * kVectorBytes>(next);
          prefetch<2 * kVectorBytes, true>(soon);
          prefetch<2 * kVectorBytes, true>(values);
          sums.template add<Bits, 0, 0>(scalars + at, codes, codes + kVectorBytes);
          if constexpr (Bits == 4) sums.template add<4, 4, 4>(scalars + width + at, codes, codes + kVectorBytes);
        }
        const Words first = load<Words>(headers), second = load<Words>(headers + kVectorBytes);
        const Pair steps{step_sizes(first), step_sizes(second)},
            offsets{code_offsets(first, Bits), code_offsets(second, Bits)};
        float* target = scores[index] + page * kPageRows + first_row;
        KVTIDE_UNROLL
        for (int row = 0; row < Count; ++row, target += kAttentionStride) {
          const Rounding rounding = load<Rounding>(scalars + row * kAttentionStride + size);
          const Floats total = splat(rounding.total);
          store(target, fma(offsets.first, total, WideDot::finish(sums.first[row])) * rounding.step * steps.first);
          store(target + kLanes,
                fma(offsets.second, total, WideDot::finish(sums.second[row])) * rounding.step * steps.second);
        }
      }
    }
  }

  // A span's sums fit 32 bits: 256 rows x 255 x kMaxWideScalar.
  template <int Count, int Bits>
  __attribute__((noinline)) void multiply_values(int index, const Rounding* roundings) const {
    constexpr int kColumns = kLanes * Bits / 4;  // bytes of a row that one pass takes
    const int width = attention.format.values.row_bytes, start = attention.format.values.codes;
    for (int column = 0; column < width; column += kColumns) {
      WideSums<Count> sums;
      for (int page = first_page(), end = end_page(); page < end; ++page) {
        const uint8_t* next = bytes(upcoming[page]) + start + column * kPageRows;
        const uint8_t* codes = bytes(pages[page]) + start + 4 * column;
        const float* scalars = scores[index] + page * kPageRows;
        for (int at = 0; at < kPageRows; at += 4, codes += 4 * width) {
          prefetch<4 * kColumns>(next);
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
  }

  // What is to be added to the codes that WideDot multiplies, so that they count from their rows' zeros.
  static KVTIDE_INLINE Floats code_offsets(Words headers, int bits) {
    return WideDot::bias(bits) - zero_codes(headers, bits);
  }

  // Adds each query's product with `part` of a key to the scores of some rows.
  void add_to_scores(const float* part, Rows some) const {
    for (int index = 0, size = attention.format.stored_dim; index < count; ++index) {
      const float* plain = query(index).plain;
      Floats sum{};
      for (int at = 0; at < size; at += kLanes) sum = fma(load(plain + at), load(part + at), sum);
      sum = sum_across(sum);
      change(scores[index], some, [&](Floats old) { return old + sum; });
    }
  }

  // Rows with one anchor have one centre. A dense span is one such run, and a compacted one a few.
  void add_centres() const {
    const HeadProfile profile(attention, kv_head);
    for (int first = rows.first, end; first < rows.end; first = end) {
      const uint32_t own = anchor(first);
      end = end_of_run(first, own);
      alignas(kLineBytes) HeadRow centre;
      profile.key_centre(own, centre);
      add_to_scores(centre, {first, end});
    }
  }

  int end_of_run(int first, uint32_t own) const {
    // Most often it takes in the rest of the whole pages.
    int end = first + 1;
    if (const int whole = rows.end / kPageRows; whole * kPageRows > end && anchor(whole * kPageRows - 1) == own) {
      Words others{};
      for (int page = first / kPageRows; page < whole; ++page) {
        KVTIDE_UNROLL
        for (int at = 0; at < kPageRows; at += kLanes) {
          others |= load<Words>(bytes(pages[page]) + at * kHeaderBytes) ^ own << kAnchorShift;
        }
      }
      if (sum_across(others >> kAnchorShift)[0] == 0) end = whole * kPageRows;
    }
    while (end < rows.end && anchor(end) == own) ++end;
    return end;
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
      const float step = step_size(load<uint32_t>(header(row)) & kMaxStep);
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
