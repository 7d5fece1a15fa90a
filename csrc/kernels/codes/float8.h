// Products of e4m3 codes. They are widened and scaled in registers, and the inputs stay floats.
#pragma once

#include "kernels/codes/inputs.h"
#include "kernels/dense.h"

namespace kvtide::KVTIDE_ISA {

struct Float8Codes {
  using Staged = FloatGroup;

  static Tiling tiling(const Matrix& matrix) { return {coded_panel_bytes(matrix), sizeof(Staged), kTileRows}; }

  static void stage_row(const Product& product, int row) {
    const OrderedRow input(product, row);
    Staged* staged = staged_row<Staged>(product, row);
    for (int group = 0; group < product.matrix.groups; ++group, staged += product.block_rows) {
      input.copy(group * kGroup, kGroup, staged->values);
    }
  }

  static void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) {
    for (int panel = first_panel; panel < end_panel; ++panel) {
      for (int block = first_block; block < end_block; ++block) {
        const int first_row = block * product.block_rows, rows = min(product.block_rows, product.rows - first_row);
        Pair sums[kTileRows];
        with_rows(rows, [&]<int Rows>() { tile<Rows>(product, first_row, panel_at(product.matrix, panel), sums); });
        finish_panel(product, panel, first_row, rows, sums, {splat(kE4m3Unit), splat(kE4m3Unit)});
      }
    }
  }

 private:
  __attribute__((noinline)) static int read_scales(const Scheme& scheme, int groups, const uint8_t* stretch,
                                                   Scales& scales) {
    const Header header(scheme, groups);
    scales.read(scheme, header, stretch);
    return header.bytes;
  }

  template <int Rows>
  static void tile(const Product& product, int first_row, const uint8_t* next, Pair* result) {
    const Matrix& matrix = product.matrix;
    const auto* inputs = reinterpret_cast<const Staged*>(product.staged) + size_t(first_row) * matrix.groups;
    const int shift = __builtin_ctz(matrix.scheme.group);
    for (int row = 0; row < Rows; ++row) result[row] = Pair{};
    for (int first = 0; first < matrix.groups; first += kStretchGroups) {
      const int groups = min(kStretchGroups, matrix.groups - first);
      Scales scales;
      next += read_scales(matrix.scheme, groups, next, scales);
      Pair sums[Rows];
      KVTIDE_UNROLL
      for (int row = 0; row < Rows; ++row) sums[row] = result[row];
      for (int group = 0; group < groups; ++group, inputs += product.block_rows) {
        const auto* scalars = reinterpret_cast<const float*>(inputs);
        for (int at = 0; at < kGroup; at += 2, next += sizeof(Words)) {
          prefetch_near(next + kNearAhead);
          const Floats* scale = scales.scales + 2 * ((group * kGroup + at) >> shift);
          repeat<2>([&]<int Half>() __attribute__((always_inline)) {
            const Pair levels = widen_e4m3<Half>(load<Words>(next));
            add_outer_product<kGroup>(sums, scalars + at + Half, {levels.first * scale[0], levels.second * scale[1]});
          });
        }
      }
      KVTIDE_UNROLL
      for (int row = 0; row < Rows; ++row) result[row] = sums[row];
    }
  }
};

}  // namespace kvtide::KVTIDE_ISA
