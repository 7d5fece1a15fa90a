// The float inner loop of matrix products and attention.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kPanelWidth = 2 * kLanes;
static_assert(kGroup % kPanelWidth == 0 && kTileRows <= kMaxTileRows);

struct Pair {
  Floats first, second;
};

KVTIDE_INLINE Pair load_half_pair(const uint16_t* source) {
  return {load_halves(source), load_halves(source + kLanes)};
}

// sums[row] += scalars[row * Stride] * pair. Called in order along a sum, so no result depends on the other rows.
template <int Stride, int Rows>
KVTIDE_INLINE void add_outer_product(Pair (&sums)[Rows], const float* scalars, Pair pair) {
  KVTIDE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Floats scalar = splat(scalars[row * Stride]);
    sums[row].first = fma(scalar, pair.first, sums[row].first);
    sums[row].second = fma(scalar, pair.second, sums[row].second);
  }
}

// Calls body.operator()<rows>(): every row count has a kernel of its own, with its sums in registers.
template <int Rows = kTileRows, class Body>
KVTIDE_INLINE void with_rows(int rows, const Body& body) {
  if (rows == Rows) return body.template operator()<Rows>();
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

KVTIDE_INLINE void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }
KVTIDE_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace kvtide::KVTIDE_ISA
