// Operations on one row of activations.
#pragma once

#include "kernels/activation.h"

namespace kvtide::KVTIDE_ISA {

// Of the first `count` lanes, or of all. A load makes the others 0.
KVTIDE_INLINE Floats load_some(const float* source, int count) {
  if (count >= kLanes) return load(source);
  Floats x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = source[lane];
  return x;
}

KVTIDE_INLINE void store_some(float* target, Floats x, int count) {
  if (count >= kLanes) return store(target, x);
  for (int lane = 0; lane < count; ++lane) target[lane] = x[lane];
}

// The largest size among some values, but never 0. A NaN counts as the largest, so that it reaches the outputs.
struct Peak {
  Ints largest = Ints(splat(1e-25f));

  KVTIDE_INLINE void add(Floats x) {
    const Ints size = Ints(abs(x));
    largest = size > largest ? size : largest;
  }
  KVTIDE_INLINE float value() const {
    int32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = max(bits, largest[lane]);
    return load<float>(&bits);
  }
};

inline float sum_squares(const float* x, int count) {
  Pair sums{};
  for (int at = 0; at < count; at += kPanelWidth) {
    const Pair values{load_some(x + at, count - at), load_some(x + at + kLanes, count - at - kLanes)};
    sums = {fma(values.first, values.first, sums.first), fma(values.second, values.second, sums.second)};
  }
  return sum_across(sums.first + sums.second)[0];
}

inline float rms_factor(const float* x, int count, float epsilon) {
  return 1 / __builtin_sqrtf(sum_squares(x, count) / float(count) + epsilon);
}

inline void norm_row(const float* x, const float* gain, int run, float epsilon, float* y, int width) {
  for (int first = 0; first < width; first += run, x += run, gain += run, y += run) {
    const float factor = rms_factor(x, run, epsilon);
    for (int at = 0; at < run; at += kLanes) {
      store_some(y + at, load_some(x + at, run - at) * factor * load_some(gain + at, run - at), run - at);
    }
  }
}

inline void add_row(const float* x, const float* other, float scale, float* y, int width) {
  for (int at = 0; at < width; at += kLanes) store(y + at, (load(x + at) + load(other + at)) * scale);
}

inline void gate_row(const float* x, const float* by, bool by_one, Squash kind, float* y, int width) {
  const Floats common = squash(kind, splat(*by));
  for (int at = 0; at < width; at += kLanes) {
    store(y + at, load(x + at) * (by_one ? common : squash(kind, load(by + at))));
  }
}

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
