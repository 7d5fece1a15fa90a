// What all matrix formats share: which output a panel's column is, reading the checkpoint, and the epilogue.
#pragma once

#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kStreamAhead = 2048;  // bytes between a prefetch and its use, when one pass streams the weights

KVTIDE_INLINE uint8_t* panel_at(const Matrix& matrix, int panel) { return matrix.data + panel * matrix.panel_bytes; }

// The checkpoint's row for a panel's column, or -1 for padding.
inline int source_row(const Matrix& matrix, int panel, int column) {
  const int output = matrix.gated ? panel * kLanes + column % kLanes : panel * kPanelWidth + column;
  if (output >= matrix.outputs) return -1;
  return matrix.gated && column >= kLanes ? matrix.outputs + output : output;
}

inline void widen(Format format, const void* source, int count, float* target) {
  if (format == Format::kFloat32) {
    std::memcpy(target, source, count * sizeof(float));
    return;
  }
  const auto* bits = static_cast<const uint16_t*>(source);
  if (format == Format::kBfloat16) {
    for (int at = 0; at < count; ++at) store(target + at, uint32_t(bits[at]) << 16);
    return;
  }
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) store(target + at, load_halves(bits + at));
  for (; at < count; ++at) {
    const uint16_t last[kLanes] = {bits[at]};
    target[at] = load_halves(last)[0];
  }
}

// The factor that RMS normalization applies to a row; 1 where the product has no norm.
inline float norm_factor(const Product& product, const float* x) {
  if (!product.gain) return 1;
  Pair squares{};
  for (int at = 0; at < product.matrix.groups * kGroup; at += kPanelWidth) {
    const Pair values = load<Pair>(x + at);
    squares = {fma(values.first, values.first, squares.first), fma(values.second, values.second, squares.second)};
  }
  const float mean = sum_across(squares.first + squares.second)[0] / float(product.matrix.inputs);
  return 1 / __builtin_sqrtf(mean + product.epsilon);
}

// Calls emit(group, values, staged) for each group of a row's normalized inputs.
template <class Staged, class Emit>
KVTIDE_INLINE void for_each_input_group(const Product& product, int row, const Emit& emit) {
  const int groups = product.matrix.groups, block_rows = product.block_rows;
  const float* x = product.x + size_t(row) * groups * kGroup;
  const float* gain = product.gain;
  const float factor = norm_factor(product, x);
  Staged* staged = reinterpret_cast<Staged*>(product.staged) + size_t(row - row % block_rows) * groups;
  for (int group = 0; group < groups; ++group) {
    Floats values[kGroup / kLanes];
    KVTIDE_UNROLL
    for (int part = 0; part < kGroup / kLanes; ++part) {
      const int at = group * kGroup + part * kLanes;
      values[part] = gain ? load(x + at) * factor * load(gain + at) : load(x + at);
    }
    emit(group, values, staged[group * block_rows + row % block_rows]);
  }
}

KVTIDE_INLINE Floats silu(Floats x) { return x / (1.0f + exp2(min(x * -kLog2E, splat(126.0f)))); }

// Scales the sums, adds the bias and the residual or applies the gate, and writes the rows.
inline void finish_panel(const Product& product, int panel, int first_row, int rows, const Pair* sums, Pair scale) {
  const bool gated = product.matrix.gated;
  const size_t stride = product.y_stride, column = size_t(panel) * (gated ? kLanes : kPanelWidth);
  Pair bias{};
  if (product.bias) bias = {load(product.bias + column), load(product.bias + column + (gated ? stride : kLanes))};
  float* y = product.y + first_row * stride + column;
  const float* residual = product.residual ? product.residual + first_row * stride + column : nullptr;
  for (int row = 0; row < rows; ++row, y += stride) {
    Floats first = fma(sums[row].first, scale.first, bias.first);
    Floats second = fma(sums[row].second, scale.second, bias.second);
    if (gated) {
      store(y, silu(first) * second);
      continue;
    }
    if (residual) {
      first += load(residual + row * stride);
      second += load(residual + row * stride + kLanes);
    }
    store(y, first);
    store(y + kLanes, second);
  }
}

}  // namespace kvtide::KVTIDE_ISA
