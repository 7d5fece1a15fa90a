// Owns the packed weights, and spreads their products over the threads.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "threads.h"

namespace kvtide {

constexpr int kMaxWidth = 1 << 24;  // of a matrix or a value

inline bool are_alike(const Matrix& a, const Matrix& b) {
  return a.gated == b.gated && a.inputs == b.inputs && a.outputs == b.outputs;
}

// Some rows of a matrix: the arrays of Codes, as bytes.
struct CodeArrays {
  std::span<const uint8_t> codes, scales, factors, offsets, offset_factors, zeros;
};

// A matrix of codes, still without its data.
Matrix describe_codes(const Kernels&, const Scheme&, size_t rows, size_t inputs, bool gated);
// The data of a matrix's outputs are those of its slices in turn, if each but the last is whole groups.
void pack_codes(const Kernels&, const Scheme&, size_t inputs, bool gated, const CodeArrays&, std::span<uint8_t> target);

class Matrices {
 public:
  Matrices(const Kernels& kernels, ThreadPool& threads) : kernels_(kernels), threads_(threads) {}

  // Returns the matrix's number. `smoothing` has a factor for each input, or is empty.
  int pack(const Source& source, size_t rows, size_t inputs, bool gated, Format format,
           std::span<const float> smoothing);
  // A table that is only looked up, and so needs no copy. The source must outlive this.
  int borrow(const Source& source, size_t rows, size_t inputs);
  // `order` has the input of each column of the codes, or is empty. The matrix can be used once it has been placed.
  int add_codes(const Scheme& scheme, size_t rows, size_t inputs, bool gated, std::span<const int32_t> order);
  // Gives a matrix of codes what pack_codes has made. The data must outlive this.
  void place(int number, std::span<const uint8_t> data);
  // A matrix that has the rows of these, one after another.
  int join(std::span<const int> parts, bool gated);
  const Matrix& table(int number) const;
  // As `table`, but one that can be multiplied.
  const Matrix& at(int number) const;

  // A lasting copy of `parts` vectors of `size`, each padded to whole groups; null for no values.
  const float* keep(std::span<const float> values, int size, int parts = 1, float padding = 0);

  // Fills in the product's staging itself.
  void multiply(Product product);
  // Several products as one job for the threads. `inputs`, unless
  // empty, has all their rows in order, each staged in a block of its own.
  void multiply_all(std::span<Product> products, std::span<const uint8_t* const> inputs = {});

  size_t bytes() const { return arena_.bytes() + borrowed_bytes_; }

 private:
  struct StagingTask {
    const Product* product;
    int first_row, first_input;
  };
  struct PanelTask {
    const Product* product;
    int first_panel, end_panel, first_block, end_block;
  };

  // How a product's rows are cut up. A thread takes a chunk of blocks through a panel at a time.
  struct Blocking {
    int blocks, chunks;
    int streams;  // panels that the kernel reads side by side, and so the fewest that a task should have
    size_t staged_bytes;

    int first_block(int64_t chunk) const { return int(blocks * chunk / chunks); }
  };

  void multiply_parts(std::span<Product> products);
  Blocking cut_into_blocks(Product& product) const;
  void add_panel_tasks(const Product& product, const Blocking& blocking);

  const Kernels& kernels_;
  ThreadPool& threads_;
  std::vector<Matrix> matrices_;
  std::deque<std::vector<int>> parts_;
  std::vector<Product> part_products_;
  std::vector<std::pair<int, int>> joined_rows_;  // a product, and a row of it
  std::vector<size_t> first_parts_;               // of each product
  std::vector<StagingTask> staging_tasks_;
  std::vector<PanelTask> panel_tasks_;
  Arena arena_;
  size_t borrowed_bytes_ = 0;
  Buffer scratch_, part_sums_;
};

}  // namespace kvtide
