// Matrices of int8 or int4 weights, multiplied with int8 inputs.
//
// A panel is: a float scale for each column; a byte scale for each [group][column]; then the codes, as
// [group][quad of inputs][column][4]. In int4, a byte's high bits are the code of the quad four further on.
#pragma once

#include "kernels/panel.h"
#include "kernels/quantize.h"

namespace kvtide::KVTIDE_ISA {

template <class Code>
struct Quantized {
  using Staged = InputGroup;
  static constexpr int kQuads = kGroup / 4;
  static constexpr int kStoredQuads = kQuads * Code::kBits / 8;
  static constexpr int kGroupBytes = kStoredQuads * kPanelWidth * 4;
  static constexpr int kBlockRows = 128;  // their sums fill half of the nearest cache
  static constexpr int kRowsAtOnce = Code::kBits == 8 ? kInt8Rows : 2;
  static constexpr int kStreamAhead = 256;  // bytes; further ahead, prefetches slow several streams down

  static Tiling tiling(const Matrix& matrix) {
    const int groups = matrix.groups;
    return {header_bytes(groups) + size_t(groups) * kGroupBytes, sizeof(InputGroup), kBlockRows, kMaxStreamedRows};
  }

  static void pack_panel(const Matrix& matrix, const Source& source, int panel, float* scratch) {
    for (int column = 0; column < kPanelWidth; ++column) {
      read_column(matrix, source, panel, column, scratch);
      pack_column(matrix, panel_at(matrix, panel), column, scratch);
    }
  }

  static void unpack_row(const Matrix& matrix, int output, float* target) {
    const uint8_t* panel = panel_at(matrix, output / kPanelWidth);
    const int column = output % kPanelWidth;
    const float column_scale = load<float>(panel + column * sizeof(float));
    for (int group = 0; group < matrix.groups; ++group) {
      const float step = column_scale * panel[sizeof(Pair) + group * kPanelWidth + column];
      const uint8_t* codes = panel + header_bytes(matrix.groups) + size_t(group) * kGroupBytes;
      uint8_t stored[kGroup];
      for (int quad = 0; quad < kQuads; ++quad) {
        store(stored + 4 * quad, Ints(read(codes, quad, column / kLanes))[column % kLanes]);
      }
      Group x;
      for (int part = 0; part < kGroupVectors; ++part) {
        x[part] = __builtin_convertvector(load_bytes(stored + part * kLanes) - 128, Floats) * step;
      }
      hadamard(x);
      for (int part = 0, at = group * kGroup; part < kGroupVectors; ++part, at += kLanes) {
        store(target + at, x[part] * load(matrix.smoothing + at));
      }
    }
    for (int at = matrix.inputs; at < matrix.groups * kGroup; ++at) target[at] = 0;
  }

  static void stage_row(const Product& product, int row) {
    const InputRow input(product, row);
    const float* smoothing = product.matrix.smoothing;
    InputGroup* staged = staged_row<InputGroup>(product, row);
    for (int first = 0; first < product.matrix.groups; first += kInputBatch) {
      const int count = min(kInputBatch, product.matrix.groups - first);
      const auto read = [&](int at) { return input.read(first * kGroup + at) * load(smoothing + first * kGroup + at); };
      quantize_inputs(read, count, staged + first * product.block_rows, product.block_rows);
    }
  }

  // Both ways add an output's groups in order, so they give the same bits.
  static void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) {
    if constexpr (kMaxStreamedRows > 0) {
      const int length = (end_panel - first_panel) / kStreams;
      with_rows<kMaxStreamedRows>(product.rows, [&]<int Rows>() {
        for (int at = 0; at < length; ++at) multiply_streams<Rows>(product, first_panel + at, length);
        first_panel += kStreams * length;
      });
    }
    for (int panel = first_panel; panel < end_panel; ++panel) multiply_panel(product, panel, first_block, end_block);
  }

 private:
  // All rows are multiplied with a group before the next is read. So the weights stream through once, at an even pace
  // and decoded once, and one kernel serves every row count.
  static void multiply_panel(const Product& product, int panel, int first_block, int end_block) {
    for (int block = first_block; block < end_block; ++block) {
      const int first_row = block * product.block_rows, rows = min(product.block_rows, product.rows - first_row);
      prefetch_outputs(product, panel, first_row, rows);
      Pair sums[kBlockRows];
      for (int row = 0; row < rows; ++row) sums[row] = Pair{};
      add_panel(product, panel_at(product.matrix, panel), first_row, rows, sums);
      finish_panel(product, panel, first_row, rows, sums, load<Pair>(panel_at(product.matrix, panel)));
    }
  }

  // Few rows only wait for memory, and the processor's own prefetchers fetch more from several streams than from one.
  // They follow a stream only while its loads ascend, so a panel's scales are fetched before its codes.
  template <int Rows>
  static void multiply_streams(const Product& product, int first_panel, int panels_apart) {
    const int groups = product.matrix.groups;
    const size_t apart = panels_apart * product.matrix.panel_bytes;
    const uint8_t* first = panel_at(product.matrix, first_panel);
    const uint8_t *codes = first + header_bytes(groups), *scales = first + sizeof(Pair);
    for (int stream = 0; stream < kStreams; ++stream) {
      for (const uint8_t* line = first; line < codes + kStreamAhead; line += kLineBytes)
        prefetch_near(line + stream * apart);
    }
    const auto* inputs = reinterpret_cast<const InputGroup*>(product.staged);
    Pair sums[kStreams][Rows] = {};
    for (int group = 0; group < groups; ++group, codes += kGroupBytes, scales += kPanelWidth, inputs += Rows) {
      KVTIDE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        add_rows<Rows>(StreamedWeights{codes + stream * apart, scales + stream * apart}, inputs, sums[stream]);
        asm volatile("" ::: "memory");  // or GCC keeps the inputs for the next stream, and runs out of registers
      }
    }
    for (int stream = 0; stream < kStreams; ++stream) {
      const Pair scale = load<Pair>(first + stream * apart);
      finish_panel(product, first_panel + stream * panels_apart, 0, Rows, sums[stream], scale);
    }
  }

  static constexpr size_t header_bytes(int groups) {
    return (sizeof(Pair) + size_t(groups) * kPanelWidth + kLineBytes - 1) / kLineBytes * kLineBytes;
  }

  static KVTIDE_INLINE Bytes read(const uint8_t* codes, int quad, int vector) {
    const Words stored = load<Words>(codes + (quad % kStoredQuads * 2 + vector) * sizeof(Words));
    return Code::decode(Bytes(quad < kStoredQuads ? stored : stored >> 4));
  }

  // Each row prefetches its share of a group to come. In one burst, the prefetches would stall the arithmetic.
  template <int Prefetches = 1>
  static void add_panel(const Product& product, const uint8_t* panel, int first_row, int rows, Pair* sums) {
    if constexpr (Prefetches * kLineBytes < kGroupBytes) {
      if (rows * Prefetches * kLineBytes < kGroupBytes) {
        return add_panel<2 * Prefetches>(product, panel, first_row, rows, sums);
      }
    }
    const int groups = product.matrix.groups, block_rows = product.block_rows;
    const auto* inputs = reinterpret_cast<const InputGroup*>(product.staged) + size_t(first_row) * groups;
    const uint8_t* codes = panel + header_bytes(groups);
    const uint8_t* ahead = codes + kNearAhead;
    // Strictly ascending, through the next panel's scales too: one prefetch out of order costs a tenth of the
    // bandwidth.
    const int group_step = int(product.matrix.panel_bytes / groups), row_step = group_step / rows;
    for (int group = 0; group < groups; ++group, codes += kGroupBytes, inputs += block_rows, ahead += group_step) {
      add_group<Prefetches>(codes, panel + sizeof(Pair) + group * kPanelWidth, inputs, rows, sums, ahead, row_step);
    }
  }

  // A group's weights, decoded once for many rows. More than two rows at once leave no registers for them, so then
  // they are read where they lie, which only int8 can afford.
  struct GroupWeights {
    const uint8_t* codes;
    Dot::Weights quads[kQuads][2];
    Dot::Scale scales[2];

    KVTIDE_INLINE Dot::Weights quad(int quad, int vector) const {
      return kRowsAtOnce > 2 ? Dot::weights(read(codes, quad, vector)) : quads[quad][vector];
    }
    KVTIDE_INLINE Dot::Scale scale(int vector) const { return scales[vector]; }
  };

  // A group's weights, read in order as they are used.
  struct StreamedWeights {
    const uint8_t *codes, *scales;

    KVTIDE_INLINE Dot::Weights quad(int quad, int vector) const {
      if (vector == 0 && quad < kStoredQuads) prefetch_near(codes + quad * sizeof(Pair) + kStreamAhead);
      return Dot::weights(read(codes, quad, vector));
    }
    KVTIDE_INLINE Dot::Scale scale(int vector) const { return Dot::scale(load_bytes(scales + vector * kLanes)); }
  };

  template <int Prefetches>
  static KVTIDE_INLINE void add_group(const uint8_t* codes, const uint8_t* scales, const InputGroup* inputs, int rows,
                                      Pair* sums, const uint8_t* ahead, int row_step) {
    GroupWeights weights;
    weights.codes = codes;
    KVTIDE_UNROLL
    for (int at = 0; at < 2 * kQuads; ++at) weights.quads[at / 2][at % 2] = Dot::weights(read(codes, at / 2, at % 2));
    weights.scales[0] = Dot::scale(load_bytes(scales));
    weights.scales[1] = Dot::scale(load_bytes(scales + kLanes));
    const InputGroup* end = inputs + rows;
    const auto add = [&]<int Rows>() __attribute__((always_inline)) {
      prefetch_lines<Rows * Prefetches>(ahead);
      add_rows<Rows>(weights, inputs, sums);
      inputs += Rows, sums += Rows, ahead += Rows * row_step;
    };
    with_rows<kRowsAtOnce - 1>(rows % kRowsAtOnce, add);
    while (inputs < end) add.template operator()<kRowsAtOnce>();
  }

  template <int Lines>
  static KVTIDE_INLINE void prefetch_lines(const uint8_t* first) {
    KVTIDE_UNROLL
    for (int line = 0; line < Lines; ++line) prefetch_near(first + line * kLineBytes);
  }

  template <int Rows, class Weights>
  static KVTIDE_INLINE void add_rows(const Weights& weights, const InputGroup* inputs, Pair* sums) {
    Dot::Sum dots[Rows][2];
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = Dot::start(inputs[row].correction);
    KVTIDE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Dot::Weights both[2] = {weights.quad(quad, 0), weights.quad(quad, 1)};
      KVTIDE_UNROLL
      for (int row = 0; row < Rows; ++row) Dot::add(dots[row], both, inputs[row].values, quad);
    }
    const Dot::Scale scales[2] = {weights.scale(0), weights.scale(1)};
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats step = splat(inputs[row].step);
      sums[row].first = fma(Dot::finish(dots[row][0], scales[0]), step, sums[row].first);
      sums[row].second = fma(Dot::finish(dots[row][1], scales[1]), step, sums[row].second);
    }
  }

  static void pack_column(const Matrix& matrix, uint8_t* panel, int column, float* weights) {
    auto* rotated = reinterpret_cast<Group*>(weights);
    float* steps = weights + matrix.groups * kGroup;
    float largest = 0;
    for (int group = 0; group < matrix.groups; ++group) {
      // The transform's own factor goes to the weights, so that the inputs need none.
      for (int part = 0; part < kGroupVectors; ++part) {
        rotated[group][part] /= load(matrix.smoothing + group * kGroup + part * kLanes) * float(kGroup);
      }
      hadamard(rotated[group]);
      steps[group] = Code::step(rotated[group]);
      largest = max(largest, steps[group]);
    }
    const float column_scale = largest / 255;
    store(panel + column * sizeof(float), column_scale);
    for (int group = 0; group < matrix.groups; ++group) {
      // Rounded up where a finer step would break the bounds.
      const float scale = min(steps[group] / column_scale + (Code::kBits == 8 ? 0.9999f : 0.5f), 255.0f);
      const uint8_t group_scale = uint8_t(max(scale, 1.0f));
      panel[sizeof(Pair) + group * kPanelWidth + column] = group_scale;
      uint8_t codes[kGroup];
      for (int part = 0; part < kGroupVectors; ++part) {
        store_bytes(codes + part * kLanes, Code::encode(rotated[group][part] * (1 / (column_scale * group_scale))));
      }
      uint8_t* target = panel + header_bytes(matrix.groups) + size_t(group) * kGroupBytes + 4 * column;
      for (int quad = 0; quad < kStoredQuads; ++quad) {
        uint32_t packed = load<uint32_t>(codes + 4 * quad);
        if constexpr (Code::kBits == 4) packed |= load<uint32_t>(codes + 4 * (quad + kStoredQuads)) << 4;
        store(target + quad * kPanelWidth * 4, packed);
      }
    }
  }
};

}  // namespace kvtide::KVTIDE_ISA
