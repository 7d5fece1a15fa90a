// The attention that a query pays to each row, from the scores that `attend` leaves behind.
#pragma once

#include "kernels/attention/partials.h"

namespace kvtide::KVTIDE_ISA {

// Whole vectors are counted from row 0, so the sum's order depends only on which rows the query sees.
inline void add_softmax(float* scores, int first_row, int end_row, float sink, float* sums) {
  const int first = first_row - first_row % kLanes, end = (end_row + kLanes - 1) / kLanes * kLanes;
  for (int row = first; row < first_row; ++row) scores[row] = -kInfinity;
  for (int row = end_row; row < end; ++row) scores[row] = -kInfinity;
  Floats peaks = splat(-kInfinity), total{};
  for (int at = first; at < end; at += kLanes) peaks = max(peaks, load(scores + at));
  const Floats highest = max_across(peaks);
  for (int at = first; at < end; at += kLanes) {
    const Floats weights = exp2(load(scores + at) - highest);
    store(scores + at, weights);
    total += weights;
  }
  const Floats factor = 1.0f / (sum_across(total) + sink_weight(sink, highest[0]));
  for (int at = first; at < end; at += kLanes) store(sums + at, fma(load(scores + at), factor, load(sums + at)));
}

}  // namespace kvtide::KVTIDE_ISA
