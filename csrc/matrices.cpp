#include "matrices.h"

#include <algorithm>
#include <bit>
#include <utility>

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

Matrix describe(const Kernels& kernels, Format format, size_t rows, size_t inputs, bool gated) {
  require(rows >= 1 && rows <= kMaxWidth && inputs >= 1 && inputs <= kMaxWidth, "a matrix is empty or too large");
  require(!gated || rows % 2 == 0, "a gated matrix needs as many gates as up projections");
  Matrix matrix{};
  matrix.format = format;
  matrix.gated = gated;
  matrix.inputs = int(inputs);
  matrix.outputs = int(gated ? rows / 2 : rows);
  matrix.groups = ceil_div(matrix.inputs, kGroup);
  matrix.panels = round_up(matrix.outputs, kGroup) / (gated ? kernels.lanes : 2 * kernels.lanes);
  return matrix;
}

void check(const Source& source) {
  require(source.format <= Format::kFloat32, "a checkpoint's matrix must hold floats");
}

void check(const Scheme& scheme) {
  const auto [bits, group, levels, scale_type, zero, has_zeros, has_factors, has_offsets, pairs_factors] = scheme;
  require(bits >= 2 && bits <= 8 && bits != 7, "codes must have from 2 to 6 bits, or 8");
  require(group >= kMinScaleGroup && group <= kStretch && std::has_single_bit(unsigned(group)),
          "a scale group must be a power of two from 16 to 256");
  require(levels >= Levels::kInteger && levels <= Levels::kE4m3 && scale_type >= ScaleType::kBfloat16 &&
              scale_type <= ScaleType::kE8m0,
          "there are no such levels or scales");
  require(zero >= 0 && zero < 1 << bits, "a zero must be one of the codes");
  require(levels == Levels::kInteger || bits == (levels == Levels::kE4m3 ? 8 : 4), "the levels do not fit the bits");
  require(levels == Levels::kInteger || !(zero || has_zeros || has_offsets), "only integers have zeros or offsets");
  require(levels != Levels::kIq4 || group >= kGroup, "iq4 levels need groups of at least 32");
  require(!pairs_factors || (has_factors && has_offsets), "only factors with offset factors form pairs");
}

// Cuts each thread's share into equal tasks.
int streamed_task_panels(const Matrix& matrix, int threads) {
  const int share = ceil_div(matrix.panels, threads);
  const int tasks = int(ceil_div(share * matrix.panel_bytes, kStreamedTaskBytes));
  return std::min(share, round_up(ceil_div(share, tasks), kStreams));
}

}  // namespace

Matrix describe_codes(const Kernels& kernels, const Scheme& scheme, size_t rows, size_t inputs, bool gated) {
  check(scheme);
  Matrix matrix = describe(kernels, Format::kCodes, rows, inputs, gated);
  matrix.scheme = scheme;
  matrix.panel_bytes = kernels.tiling(matrix).panel_bytes;
  return matrix;
}

void pack_codes(const Kernels& kernels, const Scheme& scheme, size_t inputs, bool gated, const CodeArrays& arrays,
                std::span<uint8_t> target) {
  const auto& [codes, scales, factors, offsets, offset_factors, zeros] = arrays;
  const size_t rows = codes.size() / std::max<size_t>(inputs, 1);
  Matrix matrix = describe_codes(kernels, scheme, rows, inputs, gated);
  const size_t groups = rows * ceil_div<size_t>(inputs, scheme.group);
  const size_t spans = scheme.has_factors ? rows * ceil_div<size_t>(inputs, kStretch) : groups;
  require(codes.size() == rows * inputs && scales.size() == spans * kScaleBytes[int(scheme.scale_type)] &&
              offsets.size() == scheme.has_offsets * scales.size() && factors.size() == scheme.has_factors * groups &&
              offset_factors.size() == scheme.has_offsets * factors.size() && zeros.size() == scheme.has_zeros * groups,
          "the arrays do not fit their scheme");
  const auto is_small = [](uint8_t factor) { return factor < 16; };
  require(!scheme.pairs_factors ||
              (std::ranges::all_of(factors, is_small) && std::ranges::all_of(offset_factors, is_small)),
          "factors that form pairs must be from 0 to 15");
  require(target.size() == matrix.panels * matrix.panel_bytes, "the packed codes do not fit their target");
  matrix.data = target.data();
  const Codes source{codes.data(), scales.data(), factors.data(), offsets.data(), offset_factors.data(), zeros.data()};
  for (int panel = 0; panel < matrix.panels; ++panel) kernels.pack_codes(matrix, source, panel);
}

int Matrices::pack(const Source& source, size_t rows, size_t inputs, bool gated, Format format,
                   std::span<const float> smoothing) {
  Matrix matrix = describe(kernels_, format, rows, inputs, gated);
  check(source);
  const bool is_quantized = format > Format::kFloat32;
  require(is_quantized || format == source.format, "a matrix either keeps its format or is quantized");
  require(is_quantized != smoothing.empty(), "quantized matrices, and only those, need smoothing factors");

  matrix.panel_bytes = kernels_.tiling(matrix).panel_bytes;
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
  check(source);
  Matrix& table = matrices_.emplace_back(describe(kernels_, source.format, rows, inputs, false));
  table.panels = 0;
  table.data = static_cast<uint8_t*>(const_cast<void*>(source.data));
  borrowed_bytes_ += rows * inputs * (source.format == Format::kFloat32 ? 4 : 2);
  return int(matrices_.size()) - 1;
}

int Matrices::add_codes(const Scheme& scheme, size_t rows, size_t inputs, bool gated, std::span<const int32_t> order) {
  Matrix matrix = describe_codes(kernels_, scheme, rows, inputs, gated);
  if (!order.empty()) {
    std::vector<int32_t> sorted(order.begin(), order.end());
    std::ranges::sort(sorted);
    require(order.size() == inputs && all_below(order, inputs) && std::ranges::adjacent_find(sorted) == sorted.end(),
            "a column order must have each input once");
    auto* kept = reinterpret_cast<int32_t*>(arena_.allocate(order.size_bytes()));
    std::ranges::copy(order, kept);
    matrix.order = kept;
  }
  matrices_.push_back(matrix);
  return int(matrices_.size()) - 1;
}

void Matrices::place(int number, std::span<const uint8_t> data) {
  require(size_t(number) < matrices_.size() && matrices_[number].format == Format::kCodes && !matrices_[number].data,
          "only a matrix of codes is placed, and only once");
  Matrix& matrix = matrices_[number];
  require(data.size() == matrix.panels * matrix.panel_bytes && reinterpret_cast<uintptr_t>(data.data()) % 4 == 0,
          "the packed codes do not fit the matrix");
  matrix.data = const_cast<uint8_t*>(data.data());
  borrowed_bytes_ += data.size();
}

int Matrices::join(std::span<const int> numbers, bool gated) {
  require(!numbers.empty(), "there is nothing to join");
  size_t rows = 0;
  std::vector<int> parts(numbers.begin(), numbers.end());
  for (const int number : numbers) {
    require(size_t(number) < matrices_.size(), "there is no such matrix");
    const Matrix& part = matrices_[number];
    require(part.panels && !part.gated && !part.parts && part.inputs == matrices_[numbers[0]].inputs,
            "a matrix's parts must be plain matrices of the same inputs");
    rows += part.outputs;
  }
  Matrix matrix = describe(kernels_, Format::kParts, rows, matrices_[numbers[0]].inputs, gated);
  matrix.parts = parts_.emplace_back(std::move(parts)).data();
  matrix.num_parts = int(numbers.size());
  matrices_.push_back(matrix);
  return int(matrices_.size()) - 1;
}

const Matrix& Matrices::table(int number) const {
  require(size_t(number) < matrices_.size(), "there is no such matrix");
  const Matrix& matrix = matrices_[number];
  require(matrix.data || matrix.parts, "a matrix of codes has not been placed");
  for (const int part : std::span(matrix.parts, matrix.num_parts)) table(part);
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
  const Tiling tiling = kernels_.tiling(matrix);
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
  if (matrix.parts) return multiply_parts({&product, 1});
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
  const auto has_parts = [](const Product& product) { return product.matrix.parts != nullptr; };
  if (std::ranges::any_of(products, has_parts)) return multiply_parts(products);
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

// Each part is a bare product. Then each row's sums are put side by side, and get the bias and all that follows it.
void Matrices::multiply_parts(std::span<Product> products) {
  part_products_.clear();
  first_parts_.clear();
  joined_rows_.clear();
  size_t floats = 0, widest = 0;
  for (const Product& product : products) {
    const Matrix& matrix = product.matrix;
    first_parts_.push_back(part_products_.size());
    if (!matrix.parts) part_products_.push_back(product);
    for (const int number : std::span(matrix.parts, matrix.num_parts)) {
      const size_t stride = round_up(matrices_[number].outputs, kGroup) + kGroup;  // or rows would share cache sets
      part_products_.push_back({.matrix = matrices_[number],
                                .x = product.x,
                                .gain = product.gain,
                                .epsilon = product.epsilon,
                                .y_stride = stride,
                                .rows = product.rows});
      floats += product.rows * stride;
    }
    for (int row = 0; matrix.parts && row < product.rows; ++row)
      joined_rows_.emplace_back(&product - &products[0], row);
    widest = std::max<size_t>(widest, 2 * round_up(matrix.outputs, kGroup));
  }
  float* const joined = part_sums_.reserve<float>(threads_.size() * widest + floats);
  float* next = joined + threads_.size() * widest;
  for (Product& part : part_products_) {
    if (!part.y) part.y = std::exchange(next, next + part.rows * part.y_stride);
  }
  if (products.size() > 1) {
    multiply_all(part_products_);
  } else {
    for (const Product& part : part_products_) multiply(part);
  }

  threads_.run(int(joined_rows_.size()), [&](int task, int thread) {
    const auto [index, row] = joined_rows_[task];
    const Matrix& matrix = products[index].matrix;
    const int outputs = matrix.outputs, padded = round_up(outputs, kGroup);
    float *sums = joined + thread * widest, *end = sums;
    for (const Product& part : std::span(&part_products_[first_parts_[index]], matrix.num_parts)) {
      end = std::copy_n(part.y + row * part.y_stride, part.matrix.outputs, end);
    }
    if (matrix.gated)
      std::fill(std::copy_backward(sums + outputs, end, sums + padded + outputs) + outputs, sums + 2 * padded, 0.0f);
    std::fill(sums + outputs, sums + padded, 0.0f);
    kernels_.finish_row(products[index], row, sums);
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
