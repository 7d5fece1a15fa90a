// Where a page keeps what, in each pool format. pages.py is the definition.
#pragma once

#include <cstring>

#include "kernels/attention/table.h"
#include "kernels/kernels.h"
#include "require.h"

namespace kvtide {

inline PageFormat describe_page(int head_dim, int key_bits, int value_bits) {
  const bool is_coded = key_bits < 16;
  const int stored_dim = is_coded ? round_up(head_dim, kGroup) : head_dim;
  int end = is_coded ? 2 * kPageRows * kHeaderBytes : 0;
  const auto place = [&](int bits, int headers) {
    const PageSide side{bits, stored_dim * bits / 8, headers, end, 0};
    end += kPageRows * side.row_bytes;
    return side;
  };
  PageSide keys = place(key_bits, 0), values = place(value_bits, kPageRows * kHeaderBytes);
  for (PageSide* side : {&keys, &values}) {
    side->fine = end;
    if (side->bits == 4) end += kFineRows * side->row_bytes;
  }
  return {is_coded, stored_dim, keys, values, end};
}

// Copies row `from` of one page to row `to` of another, or of the same.
inline void move_row(const PageFormat& format, const uint8_t* source, int from, uint8_t* target, int to) {
  const PageSide &keys = format.keys, &values = format.values;
  const auto copy = [&](int start, int size) {
    std::memmove(target + start + to * size, source + start + from * size, size);
  };
  if (!format.is_coded) {
    for (int at = 0; at < keys.row_bytes; at += 2) copy(at * kPageRows, 2);
    return copy(values.codes, values.row_bytes);
  }
  for (int at = 0; at < keys.row_bytes; at += 4) copy(keys.codes + at * kPageRows, 4);
  const auto first_value = [&](int row) { return values.codes + (row - row % 4) * values.row_bytes + row % 4; };
  for (int at = 0; at < values.row_bytes; ++at) target[first_value(to) + 4 * at] = source[first_value(from) + 4 * at];
  for (const PageSide& side : {keys, values}) {
    copy(side.headers, kHeaderBytes);
    if (side.bits != 4 || to >= kFineRows) continue;
    if (from < kFineRows) {
      copy(side.fine, side.row_bytes);
    } else {
      std::memset(target + side.fine + to * side.row_bytes, kNoFine, side.row_bytes);
    }
  }
}

}  // namespace kvtide
