// Owns the packed weights, and spreads their products over the threads.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "threads.h"

namespace kvtide {

class Matrices {
 public:
  Matrices(const Kernels& kernels, ThreadPool& threads) : kernels_(kernels), threads_(threads) {}

  // Returns the matrix's number. `smoothing` has a factor for each input, or is empty.
  int pack(const Source& source, size_t rows, size_t inputs, bool gated, Format format,
           std::span<const float> smoothing);
  const Matrix& at(int number) const;

  // A lasting copy of `parts` vectors of `size`, each padded to whole groups; null for no values.
  const float* keep(std::span<const float> values, int size, int parts = 1, float padding = 0);

  // Fills in the product's staging itself.
  void multiply(Product product);

  size_t bytes() const { return arena_.bytes(); }

 private:
  const Kernels& kernels_;
  ThreadPool& threads_;
  std::vector<Matrix> matrices_;
  Arena arena_;
  Buffer scratch_;
};

}  // namespace kvtide
