// Owns the packed weights, and spreads their products over the threads.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "threads.h"

namespace kvtide {

constexpr int kMaxWidth = 1 << 24;  // of a matrix or a value

inline bool are_alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.gated == b.gated && a.inputs == b.inputs && a.outputs == b.outputs;
}

class Matrices {
 public:
  Matrices(const Kernels& kernels, ThreadPool& threads) : kernels_(kernels), threads_(threads) {}

  // Returns the matrix's number. `smoothing` has a factor for each input, or is empty.
  int pack(const Source& source, size_t rows, size_t inputs, bool gated, Format format,
           std::span<const float> smoothing);
  // A table that is only looked up, and so needs no copy. The source must outlive this.
  int borrow(const Source& source, size_t rows, size_t inputs);
  const Matrix& table(int number) const;
  // As `table`, but one that can be multiplied.
  const Matrix& at(int number) const;

  // A lasting copy of `parts` vectors of `size`, each padded to whole groups; null for no values.
  const float* keep(std::span<const float> values, int size, int parts = 1, float padding = 0);

  // Fills in the product's staging itself.
  void multiply(Product product);
  // Products of one shape and format, whose rows may differ in number, as one job for the threads. `inputs`, unless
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

  Blocking cut_into_blocks(Product& product) const;
  void add_panel_tasks(const Product& product, const Blocking& blocking);

  const Kernels& kernels_;
  ThreadPool& threads_;
  std::vector<Matrix> matrices_;
  std::vector<StagingTask> staging_tasks_;
  std::vector<PanelTask> panel_tasks_;
  Arena arena_;
  size_t borrowed_bytes_ = 0;
  Buffer scratch_;
};

}  // namespace kvtide
