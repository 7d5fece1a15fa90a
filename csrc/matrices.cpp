#include "matrices.h"

#include <algorithm>

#include "require.h"

namespace kvtide {
namespace {

// Staged rows are read again for every panel, so a thread works on as many as its second-level cache holds with ease.
constexpr size_t kChunkBytes = 256 << 10;
constexpr int kMinChunkRows = 48;       // with fewer, reading the weights again for each chunk would be the limit
constexpr int kMinParallelGroups = 64;  // staging fewer takes less time than handing them to another core
constexpr int kStagingRows = 8;         // of a task: their staged groups fill whole cache lines
constexpr int kStreamingRows = 3;       // reading a panel from memory takes about as long as multiplying this many rows
constexpr size_t kStreamedTaskBytes = 512 << 10;  // a stream starts slowly, so it should run through several panels
constexpr size_t kTaskCost = 1 << 20;             // in bytes of weights times rows

void check(const Source& source, size_t rows, size_t inputs) {
  require(rows >= 1 && rows <= kMaxWidth && inputs >= 1 && inputs <= kMaxWidth, "a matrix is empty or too large");
  require(source.format <= Format::kFloat32, "a checkpoint's matrix must hold floats");
}

// Cuts each thread's share into equal tasks.
int streamed_task_panels(const Matrix& matrix, int threads) {
  const int share = ceil_div(matrix.panels, threads);
  const int tasks = int(ceil_div(share * matrix.panel_bytes, kStreamedTaskBytes));
  return std::min(share, round_up(ceil_div(share, tasks), kStreams));
}

}  // namespace

int Matrices::pack(const Source& source, size_t rows, size_t inputs, bool gated, Format format,
                   std::span<const float> smoothing) {
  check(source, rows, inputs);
  require(!gated || rows % 2 == 0, "a gated matrix needs as many gates as up projections");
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

int Matrices::borrow(const Source& source, size_t rows, size_t inputs) {
  check(source, rows, inputs);
  Matrix& table = matrices_.emplace_back();
  table.format = source.format;
  table.inputs = int(inputs);
  table.outputs = int(rows);
  table.data = static_cast<uint8_t*>(const_cast<void*>(source.data));
  borrowed_bytes_ += rows * inputs * (source.format == Format::kFloat32 ? 4 : 2);
  return int(matrices_.size()) - 1;
}

const Matrix& Matrices::table(int number) const {
  require(size_t(number) < matrices_.size(), "there is no such matrix");
  return matrices_[number];
}

const Matrix& Matrices::at(int number) const {
  require(table(number).panels > 0, "a table cannot be multiplied");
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

// Sets the product's block_rows.
Matrices::Blocking Matrices::cut_into_blocks(Product& product) const {
  const Matrix& matrix = product.matrix;
  const Tiling tiling = kernels_.tiling(matrix.format, matrix.groups);
  // Even blocks: 16 rows are better served as 8 + 8 than as 12 + 4.
  product.block_rows = ceil_div(product.rows, ceil_div(product.rows, tiling.max_block_rows));
  const int blocks = ceil_div(product.rows, product.block_rows);
  const size_t block_bytes = size_t(product.block_rows) * matrix.groups * tiling.staged_bytes;
  const int chunk_blocks = std::max(int(kChunkBytes / block_bytes), ceil_div(kMinChunkRows, product.block_rows));
  return {blocks, std::min(ceil_div(blocks, chunk_blocks), INT32_MAX / matrix.panels),
          product.rows <= tiling.max_streamed_rows ? kStreams : 1, blocks * block_bytes};
}

void Matrices::multiply(Product product) {
  if (product.rows == 0) return;
  const Matrix& matrix = product.matrix;
  const Blocking blocking = cut_into_blocks(product);
  product.staged = scratch_.reserve<uint8_t>(blocking.staged_bytes);

  const auto stage = [&](int task, int) {
    const int end = std::min((task + 1) * kStagingRows, product.rows);
    for (int row = task * kStagingRows; row < end; ++row) kernels_.stage_row(product, row);
  };
  threads_.run(ceil_div(product.rows, kStagingRows), stage, size_t(product.rows) * matrix.groups >= kMinParallelGroups);

  const int task_panels = blocking.streams > 1 ? streamed_task_panels(matrix, threads_.size()) : 1;
  const int tasks = ceil_div(matrix.panels, task_panels);
  threads_.run(blocking.chunks * tasks, [&](int task, int) {
    const int chunk = task / tasks, first = task % tasks * task_panels;
    kernels_.multiply(product, first, std::min(first + task_panels, matrix.panels), blocking.first_block(chunk),
                      blocking.first_block(chunk + 1));
  });
}

void Matrices::multiply_all(std::span<Product> products, std::span<const uint8_t* const> inputs) {
  const auto in_whole_lines = [](size_t bytes) { return round_up<size_t>(bytes, kLineBytes); };
  size_t staged_bytes = 0;
  for (Product& product : products) staged_bytes += in_whole_lines(cut_into_blocks(product).staged_bytes);
  uint8_t* staged = scratch_.reserve<uint8_t>(staged_bytes);
  staging_tasks_.clear();
  panel_tasks_.clear();
  int first_input = 0;
  for (Product& product : products) {
    const Blocking blocking = cut_into_blocks(product);
    product.staged = staged;
    staged += in_whole_lines(blocking.staged_bytes);
    for (int row = 0; row < product.rows; row += kStagingRows) staging_tasks_.push_back({&product, row, first_input});
    first_input += product.rows;
    add_panel_tasks(product, blocking);
  }

  threads_.run(int(staging_tasks_.size()), [&](int index, int) {
    const auto [product, first_row, first_input] = staging_tasks_[index];
    for (int row = first_row; row < std::min(first_row + kStagingRows, product->rows); ++row) {
      inputs.empty() ? kernels_.stage_row(*product, row)
                     : kernels_.copy_staged(*product, row, inputs[first_input + row]);
    }
  });
  threads_.run(int(panel_tasks_.size()), [&](int index, int) {
    const PanelTask& task = panel_tasks_[index];
    kernels_.multiply(*task.product, task.first_panel, task.end_panel, task.first_block, task.end_block);
  });
}

// A product with few rows gets more panels to a task, so that the threads' equal shares of tasks take about as long.
void Matrices::add_panel_tasks(const Product& product, const Blocking& blocking) {
  const int panels = product.matrix.panels;
  const size_t panel_cost = product.matrix.panel_bytes * (product.rows / blocking.chunks + kStreamingRows);
  const int task_panels = round_up(int(ceil_div(kTaskCost, panel_cost)), blocking.streams);
  for (int chunk = 0; chunk < blocking.chunks; ++chunk) {
    for (int first = 0; first < panels; first += task_panels) {
      panel_tasks_.push_back({&product, first, std::min(first + task_panels, panels), blocking.first_block(chunk),
                              blocking.first_block(chunk + 1)});
    }
  }
}

}  // namespace kvtide
