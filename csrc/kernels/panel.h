// What all matrix formats share: which output a panel's column is, reading the checkpoint, and the epilogue.
#pragma once

#include "kernels/rows.h"

namespace kvtide::KVTIDE_ISA {

// Bytes between a prefetch and its use, as weights stream from memory to the second-level cache, and on to the first.
constexpr int kFarAhead = 4096, kNearAhead = 2048;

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

// A column's weights as floats, padded with zeros to whole groups.
inline void read_column(const Matrix& matrix, const Source& source, int panel, int column, float* target) {
  const size_t row_bytes = size_t(matrix.inputs) * (source.format == Format::kFloat32 ? 4 : 2);
  const int row = source_row(matrix, panel, column);
  std::memset(target, 0, size_t(matrix.groups) * kGroup * sizeof(float));
  if (row >= 0) widen(source.format, static_cast<const uint8_t*>(source.data) + row * row_bytes, matrix.inputs, target);
}

// The factor that RMS normalization applies to a row; 1 where the product has no norm.
inline float norm_factor(const Product& product, const float* x) {
  if (!product.gain) return 1;
  const float mean = sum_squares(x, product.matrix.groups * kGroup) / float(product.matrix.inputs);
  return 1 / __builtin_sqrtf(mean + product.epsilon);
}

// One row of a product's inputs, normalized as it is read.
struct InputRow {
  const float *x, *gain;
  float factor;

  InputRow(const Product& product, int row)
      : x(product.x.data + row * product.x.stride), gain(product.gain), factor(norm_factor(product, x)) {}

  KVTIDE_INLINE Floats read(int at) const { return gain ? load(x + at) * factor * load(gain + at) : load(x + at); }
};

// Where a row's first group is staged. The next is `block_rows` further on.
template <class Staged>
KVTIDE_INLINE Staged* staged_row(const Product& product, int row) {
  const int in_block = row % product.block_rows;
  return reinterpret_cast<Staged*>(product.staged) + size_t(row - in_block) * product.matrix.groups + in_block;
}

// A panel's outputs lie a row apart, where no hardware prefetcher looks.
inline void prefetch_outputs(const Product& product, int panel, int first_row, int rows) {
  const int width = product.matrix.gated ? kLanes : kPanelWidth;
  for (size_t row = first_row; row < size_t(first_row + rows); ++row) {
    for (int column = 0; column < width; column += kLineBytes / sizeof(float)) {
      const size_t at = row * product.y_stride + panel * width + column;
      prefetch_far(product.y + at);
      if (product.residual) prefetch_far(product.residual + at);
    }
  }
}

// Scales the sums, adds the bias, applies the activation, adds the residual, and writes the rows.
inline void finish_panel(const Product& product, int panel, int first_row, int rows, const Pair* sums, Pair scale) {
  const bool gated = product.matrix.gated;
  const Activation activation = product.activation;
  const size_t stride = product.y_stride, column = size_t(panel) * (gated ? kLanes : kPanelWidth);
  const Floats multiplier = splat(product.scale);
  Pair bias{};
  if (product.bias) {
    bias = {load(product.bias + column), load(product.bias + column + (gated ? product.matrix.panels : 1) * kLanes)};
  }
  float* y = product.y + first_row * stride + column;
  const float* residual = product.residual ? product.residual + first_row * stride + column : nullptr;
  for (int row = 0; row < rows; ++row, y += stride) {
    Floats first = fma(sums[row].first, scale.first, bias.first) * multiplier;
    Floats second = fma(sums[row].second, scale.second, bias.second) * multiplier;
    if (gated) {
      store(y, activate(activation, first, second));
      continue;
    }
    if (activation.kind != Activation::kNone)
      first = activate(activation, first), second = activate(activation, second);
    if (residual) {
      first += load(residual + row * stride);
      second += load(residual + row * stride + kLanes);
    }
    store(y, first);
    store(y + kLanes, second);
  }
}

// A row of a table that was left as the checkpoint has it.
inline void look_up_row(const Matrix& table, int row, float* target) {
  const size_t row_bytes = size_t(table.inputs) * (table.format == Format::kFloat32 ? 4 : 2);
  widen(table.format, table.data + row * row_bytes, table.inputs, target);
}

}  // namespace kvtide::KVTIDE_ISA
