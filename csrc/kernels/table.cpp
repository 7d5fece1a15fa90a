// Compiled once for each instruction set.
#include "kernels/codes/float8.h"
#include "kernels/codes/integers.h"
#include "kernels/codes/repack.h"
#include "kernels/dense.h"
#include "kernels/quantized.h"
#include "kernels/recurrence.h"
#include "kernels/sample.h"
#include "kernels/w8a8.h"

namespace kvtide::KVTIDE_ISA {
namespace {

template <class Body>
auto with_format(Format format, const Body& body) {
  switch (format) {
    case Format::kBfloat16:
      return body(Dense<Bfloat16>());
    case Format::kFloat16:
      return body(Dense<Float16>());
    case Format::kFloat32:
      return body(Dense<Float32>());
    case Format::kInt8:
      return body(Quantized<Int8>());
    case Format::kW8a8:
      return body(W8a8());
    default:
      return body(Quantized<Int4>());
  }
}

template <class Body>
auto with_kernel(const Matrix& matrix, const Body& body) {
  if (matrix.format != Format::kCodes) return with_format(matrix.format, body);
  return matrix.scheme.levels == Levels::kE4m3 ? body(Float8Codes()) : with_integer_codes(matrix.scheme, body);
}

Tiling tiling(const Matrix& matrix) {
  return with_kernel(matrix, [&](auto kind) { return kind.tiling(matrix); });
}

void pack_panel(const Matrix& matrix, const Source& source, int panel, float* scratch) {
  with_format(matrix.format, [&](auto kind) { kind.pack_panel(matrix, source, panel, scratch); });
}

void unpack_row(const Matrix& matrix, int output, float* target) {
  if (matrix.panels == 0) return look_up_row(matrix, output, target);
  if (matrix.format == Format::kCodes) return unpack_codes(matrix, output, target);
  with_format(matrix.format, [&](auto kind) { kind.unpack_row(matrix, output, target); });
}

void stage_row(const Product& product, int row) {
  with_kernel(product.matrix, [&](auto kind) { kind.stage_row(product, row); });
}

void copy_staged(const Product& product, int row, const uint8_t* source) {
  with_kernel(product.matrix, [&]<class Kind>(Kind) {
    using Staged = typename Kind::Staged;
    Staged* target = staged_row<Staged>(product, row);
    const size_t groups = product.matrix.groups, stride = product.block_rows;
    for (size_t group = 0; group < groups; ++group) {
      std::memcpy(target + group * stride, source + group * sizeof(Staged), sizeof(Staged));
    }
  });
}

void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) {
  with_kernel(product.matrix,
              [&](auto kind) { kind.multiply(product, first_panel, end_panel, first_block, end_block); });
}

void finish_row(const Product& product, int row, const float* sums) {
  const Matrix& matrix = product.matrix;
  for (int panel = 0; panel < matrix.panels; ++panel, sums += matrix.gated ? kLanes : kPanelWidth) {
    const Pair pair{load(sums), load(sums + (matrix.gated ? matrix.panels : 1) * kLanes)};
    finish_panel(product, panel, row, 1, &pair, {splat(1.0f), splat(1.0f)});
  }
}

}  // namespace

extern const AttentionKernels attention_kernels;

extern constinit const Kernels kernels{
    kLanes,       tiling,   pack_panel, pack_codes, unpack_row, stage_row, copy_staged,        multiply, finish_row,
    add_weighted, norm_row, add_row,    gate_row,   convolve,   scan,      &attention_kernels, sample,
};

}  // namespace kvtide::KVTIDE_ISA
