// Compiled once for each instruction set.
#include "kernels/dense.h"
#include "kernels/quantized.h"
#include "kernels/recurrence.h"
#include "kernels/sample.h"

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
    default:
      return body(Quantized<Int4>());
  }
}

Tiling tiling(Format format, int groups) {
  return with_format(format, [&](auto kind) { return kind.tiling(groups); });
}

void pack_panel(const Matrix& matrix, const Source& source, int panel, float* scratch) {
  with_format(matrix.format, [&](auto kind) { kind.pack_panel(matrix, source, panel, scratch); });
}

void unpack_row(const Matrix& matrix, int output, float* target) {
  if (matrix.panels == 0) return look_up_row(matrix, output, target);
  with_format(matrix.format, [&](auto kind) { kind.unpack_row(matrix, output, target); });
}

void stage_row(const Product& product, int row) {
  with_format(product.matrix.format, [&](auto kind) { kind.stage_row(product, row); });
}

void copy_staged(const Product& product, int row, const uint8_t* source) {
  with_format(product.matrix.format, [&]<class Kind>(Kind) {
    using Staged = typename Kind::Staged;
    Staged* target = staged_row<Staged>(product, row);
    const size_t groups = product.matrix.groups, stride = product.block_rows;
    for (size_t group = 0; group < groups; ++group) {
      std::memcpy(target + group * stride, source + group * sizeof(Staged), sizeof(Staged));
    }
  });
}

void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) {
  with_format(product.matrix.format,
              [&](auto kind) { kind.multiply(product, first_panel, end_panel, first_block, end_block); });
}

}  // namespace

extern const AttentionKernels attention_kernels;

extern constinit const Kernels kernels{
    kLanes,   tiling,  pack_panel, unpack_row, stage_row, copy_staged,        multiply, add_weighted,
    norm_row, add_row, gate_row,   convolve,   scan,      &attention_kernels, sample,
};

}  // namespace kvtide::KVTIDE_ISA
