// What the headers of a span's quantized pages say. It is worked out once for all of a task's tiles.
#pragma once

#include "kernels/attention/coded_rows.h"
#include "kernels/attention/span_tile.h"

namespace kvtide::KVTIDE_ISA {

class CodedSpan {
 public:
  // A row's numbers are step x (offset + the code as WideDot gives it).
  struct Grids {
    alignas(kLineBytes) float steps[kSpanRows], offsets[kSpanRows];
  };

  Grids keys, values;
  bool has_one_centre;  // as a dense span has
  alignas(kLineBytes) HeadRow first_centre;

  // `rows` are those that any of the task's queries sees.
  void read(const Attention& attention, int kv_head, const uint16_t* const* pages, Rows rows) {
    pages_ = pages;
    read_grids(attention.format.keys, rows, keys);
    read_grids(attention.format.values, rows, values);
    has_one_centre = end_of_run(rows) == rows.end;
    HeadProfile(attention, kv_head).key_centre(anchor(rows.first), first_centre);
  }

  uint32_t anchor(int row) const { return load<uint32_t>(header(row)) >> kAnchorShift; }

  // The end of the rows that have the anchor of the first, and so its centre.
  int end_of_run(Rows rows) const {
    const uint32_t own = anchor(rows.first);
    int end = rows.first + 1;
    // Most often it takes in the rest of the whole pages.
    if (const int whole = rows.end / kPageRows * kPageRows; whole > end && anchor(whole - 1) == own) {
      Words others{};
      for (int row = rows.first & -kPageRows; row < whole; row += kPageRows) {
        KVTIDE_UNROLL
        for (int at = 0; at < kPageRows; at += kLanes) {
          others |= load<Words>(header(row) + at * kHeaderBytes) ^ own << kAnchorShift;
        }
      }
      if (sum_across(others >> kAnchorShift)[0] == 0) end = whole;
    }
    while (end < rows.end && anchor(end) == own) ++end;
    return end;
  }

 private:
  const uint8_t* header(unsigned row) const { return bytes(pages_[row / kPageRows]) + row % kPageRows * kHeaderBytes; }

  void read_grids(const PageSide& side, Rows rows, Grids& grids) const {
    for (int row = rows.first & -kPageRows, bits = side.bits; row < rows.end; row += kPageRows) {
      const uint8_t* headers = header(row) + side.headers;
      KVTIDE_UNROLL
      for (int at = 0; at < kPageRows; at += kLanes) {
        const Words words = load<Words>(headers + at * kHeaderBytes);
        store(grids.steps + row + at, step_sizes(words));
        store(grids.offsets + row + at, WideDot::bias(bits) - zero_codes(words, bits));
      }
    }
  }

  const uint16_t* const* pages_;
};

}  // namespace kvtide::KVTIDE_ISA
