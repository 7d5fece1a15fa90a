// Matrices that keep the checkpoint's 16 or 32 bits. A panel is [input][column].
#pragma once

#include "kernels/panel.h"

namespace kvtide::KVTIDE_ISA {

struct FloatGroup {
  float values[kGroup];
};

struct Bfloat16 {
  using Stored = uint16_t;
  // The two vectors alternate, so that one load, a shift and a mask widen both.
  static constexpr int place(int column) { return column % kLanes * 2 + column / kLanes; }
  static KVTIDE_INLINE Pair read(const Stored* source) {
    const Words both = load<Words>(source);
    return {Floats(both << 16), Floats(both & 0xffff0000)};
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr int place(int column) { return column; }
  static KVTIDE_INLINE Pair read(const Stored* source) { return load_half_pair(source); }
};

struct Float32 {
  using Stored = float;
  static constexpr int place(int column) { return column; }
  static KVTIDE_INLINE Pair read(const Stored* source) { return {load(source), load(source + kLanes)}; }
};

template <class Element>
struct Dense {
  using Stored = typename Element::Stored;
  using Staged = FloatGroup;
  static constexpr int kInputBytes = kPanelWidth * sizeof(Stored);

  static Tiling tiling(const Matrix& matrix) {
    return {size_t(matrix.groups) * kGroup * kInputBytes, sizeof(FloatGroup), kTileRows};
  }

  static void pack_panel(const Matrix& matrix, const Source& source, int panel, float*) {
    constexpr int kInputs = 128;  // inputs at a time: the part of the panel being filled stays in the nearest cache
    auto* target = reinterpret_cast<Stored*>(panel_at(matrix, panel));
    for (int first = 0; first < matrix.inputs; first += kInputs) {
      const int end = min(first + kInputs, matrix.inputs);
      for (int column = 0; column < kPanelWidth; ++column) {
        const int row = source_row(matrix, panel, column);
        if (row < 0) continue;
        const Stored* weights = static_cast<const Stored*>(source.data) + size_t(row) * matrix.inputs;
        for (int at = first; at < end; ++at) target[at * kPanelWidth + Element::place(column)] = weights[at];
      }
    }
  }

  static void unpack_row(const Matrix& matrix, int output, float* target) {
    const auto* weights = reinterpret_cast<const Stored*>(panel_at(matrix, output / kPanelWidth));
    for (int at = 0; at < matrix.groups * kGroup; ++at) {
      const Pair pair = Element::read(weights + at * kPanelWidth);
      const Floats half = output % kPanelWidth < kLanes ? pair.first : pair.second;
      target[at] = half[output % kLanes];
    }
  }

  static void stage_row(const Product& product, int row) {
    const InputRow input(product, row);
    FloatGroup* staged = staged_row<FloatGroup>(product, row);
    for (int group = 0; group < product.matrix.groups; ++group, staged += product.block_rows) {
      KVTIDE_UNROLL
      for (int at = 0; at < kGroup; at += kLanes) store(staged->values + at, input.read(group * kGroup + at));
    }
  }

  static void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) {
    for (int panel = first_panel; panel < end_panel; ++panel) multiply_panel(product, panel, first_block, end_block);
  }

 private:
  static void multiply_panel(const Product& product, int panel, int first_block, int end_block) {
    const Matrix& matrix = product.matrix;
    const uint8_t* weights = panel_at(matrix, panel);
    const int passes = end_block - first_block;
    for (int pass = 0; pass < passes; ++pass) {
      const int first_row = (first_block + pass) * product.block_rows;
      const int rows = min(product.block_rows, product.rows - first_row);
      // Only the first pass would wait for memory, so several share the fetching of the next panel among them.
      const size_t lead = passes == 1 ? kFarAhead : matrix.panel_bytes + matrix.panel_bytes * pass / passes;
      const Stream stream{weights + lead, (kInputBytes + passes - 1) / passes};
      Pair sums[kTileRows];
      with_rows(rows, [&]<int Rows>() { tile<Rows>(product, first_row, weights, stream, sums); });
      finish_panel(product, panel, first_row, rows, sums, {splat(1.0f), splat(1.0f)});
    }
  }

  struct Stream {
    const uint8_t* next;
    int step;
  };

  template <int Rows>
  static void tile(const Product& product, int first_row, const uint8_t* panel, Stream stream, Pair* result) {
    const int groups = product.matrix.groups, block_rows = product.block_rows;
    const auto* inputs = reinterpret_cast<const FloatGroup*>(product.staged) + size_t(first_row) * groups;
    const auto* weights = reinterpret_cast<const Stored*>(panel);
    Pair sums[Rows] = {};
    for (int group = 0; group < groups; ++group, inputs += block_rows) {
      const auto* scalars = reinterpret_cast<const float*>(inputs);
#pragma GCC unroll 2
      for (int at = 0; at < kGroup; ++at, weights += kPanelWidth, stream.next += stream.step) {
        prefetch_far(stream.next);
        prefetch_near(weights + kNearAhead / sizeof(Stored));
        add_outer_product<kGroup>(sums, scalars + at, Element::read(weights));
      }
    }
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) result[row] = sums[row];
  }
};

}  // namespace kvtide::KVTIDE_ISA
