// Adds up the outputs of a row's experts.
#pragma once

#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

inline void add_weighted(const float* const* rows, const float* weights, int count, const float* residual, float* y,
                         int width) {
  for (int at = 0; at < width; at += kPanelWidth) {
    Pair sums[1] = {};
    for (int row = 0; row < count; ++row) add_outer_product<1>(sums, weights + row, load<Pair>(rows[row] + at));
    if (residual) sums[0] = {sums[0].first + load(residual + at), sums[0].second + load(residual + at + kLanes)};
    store(y + at, sums[0]);
  }
}

}  // namespace kvtide::KVTIDE_ISA
