#include "matrices.h"

#include <algorithm>

#include "require.h"

namespace kvtide {
namespace {

constexpr size_t kMaxWidth = 1 << 24;
// Staged rows are read again for every panel, so a thread works on as many as its second-level cache holds with ease.
constexpr size_t kChunkBytes = 256 << 10;
constexpr int kMinChunkRows = 48;       // with fewer, reading the weights again for each chunk would be the limit
constexpr int kMinParallelGroups = 64;  // staging fewer takes less time than handing them to another core

}  // namespace

int Matrices::pack(const Source& source, size_t rows, size_t inputs, bool gated, Format format,
                   std::span<const float> smoothing) {
  require(rows >= 1 && rows <= kMaxWidth && inputs >= 1 && inputs <= kMaxWidth, "a matrix is empty or too large");
  require(!gated || rows % 2 == 0, "a gated matrix needs as many gates as up projections");
  require(source.format <= Format::kFloat32, "a checkpoint's matrix must hold floats");
  const bool is_quantized = format > Format::kFloat32;
  require(is_quantized || format == source.format, "a matrix either keeps its format or is quantized");
  require(is_quantized != smoothing.empty(), "quantized matrices, and only those, need smoothing factors");

  Matrix matrix{};
  matrix.format = format;
  matrix.gated = gated;
  matrix.inputs = int(inputs);
  matrix.outputs = int(gated ? rows / 2 : rows);
  matrix.groups = ceil_div(matrix.inputs, kGroup);
  matrix.panels = round_up(matrix.outputs, kGroup) / (gated ? kernels_.lanes : 2 * kernels_.lanes);
  matrix.panel_bytes = kernels_.tiling(format, matrix.groups).panel_bytes;
  matrix.smoothing = keep(smoothing, matrix.inputs, 1, 1);
  matrix.data = arena_.allocate(matrix.panels * matrix.panel_bytes);

  const size_t stride = round_up(matrix.groups * (kGroup + 1), kGroup);
  float* scratch = scratch_.reserve<float>(stride * threads_.size());
  threads_.run(matrix.panels,
               [&](int panel, int thread) { kernels_.pack_panel(matrix, source, panel, scratch + thread * stride); });
  threads_.rest();
  matrices_.push_back(matrix);
  return int(matrices_.size()) - 1;
}

const Matrix& Matrices::at(int number) const {
  require(size_t(number) < matrices_.size(), "there is no such matrix");
  return matrices_[number];
}

const float* Matrices::keep(std::span<const float> values, int size, int parts, float padding) {
  if (values.empty()) return nullptr;
  require(values.size() == size_t(size) * parts, "a gain, bias or smoothing vector has the wrong length");
  const size_t stride = round_up(size, kGroup);
  auto* kept = reinterpret_cast<float*>(arena_.allocate(parts * stride * sizeof(float)));
  std::fill_n(kept, parts * stride, padding);
  for (int part = 0; part < parts; ++part) std::copy_n(&values[part * size], size, kept + part * stride);
  return kept;
}

void Matrices::multiply(Product product) {
  if (product.rows == 0) return;
  const Matrix& matrix = product.matrix;
  const Tiling tiling = kernels_.tiling(matrix.format, matrix.groups);
  // Even blocks: 16 rows are better served as 8 + 8 than as 12 + 4.
  product.block_rows = ceil_div(product.rows, ceil_div(product.rows, tiling.max_block_rows));
  const int blocks = ceil_div(product.rows, product.block_rows);
  const size_t block_bytes = size_t(product.block_rows) * matrix.groups * tiling.staged_bytes;
  product.staged = scratch_.reserve<uint8_t>(blocks * block_bytes);

  constexpr int kTaskRows = 8;  // their staged groups fill whole cache lines
  const auto stage = [&](int task, int) {
    const int end = std::min((task + 1) * kTaskRows, product.rows);
    for (int row = task * kTaskRows; row < end; ++row) kernels_.stage_row(product, row);
  };
  threads_.run(ceil_div(product.rows, kTaskRows), stage, size_t(product.rows) * matrix.groups >= kMinParallelGroups);

  const int chunk_blocks = std::max(int(kChunkBytes / block_bytes), ceil_div(kMinChunkRows, product.block_rows));
  const int chunks = std::min(ceil_div(blocks, chunk_blocks), INT32_MAX / matrix.panels);
  threads_.run(chunks * matrix.panels, [&](int task, int) {
    const int64_t chunk = task / matrix.panels;
    kernels_.multiply(product, task % matrix.panels, int(blocks * chunk / chunks), int(blocks * (chunk + 1) / chunks));
  });
}

}  // namespace kvtide
