// Spreads convolutions and scans over the threads. A task is some strips of one sequence's state.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "step.h"
#include "threads.h"

namespace kvtide {

// Where each strip of a state array lies.
using StripPlaces = std::vector<StripPlace>;

// A strip's tokens are taken in order by one task, and strips never mix: so no result depends on the batch or threads.
class Recurrences {
 public:
  Recurrences(const Kernels& kernels, ThreadPool& threads, const Pool& pool);

  // Checks the places of StateArray(heads, rows, channels), whose blocks every later step must then name.
  StripPlaces place(std::span<const int32_t> places, int heads, int rows, int channels);
  // Must precede the step's runs, and follow its check.
  void plan(const Step& step);

  void run(const Convolution& convolution, const StripPlaces& places, Rows x, float* y, size_t y_stride);
  void run(const Scan& scan, const StripPlaces& places, Rows qkv, Rows rates, float* y, size_t y_stride);

 private:
  // A head's strips are cut into tasks of at most `task_strips`. `whole` has the rows of all sequences.
  template <class Kernel>
  void spread(StripTask whole, int heads, int head_strips, int task_strips, size_t scratch_floats,
              const Kernel& kernel);

  const Kernels& kernels_;
  ThreadPool& threads_;
  float* const pool_;
  const size_t block_floats_;
  int state_blocks_ = 0;  // that the places reach into

  const Step* step_ = nullptr;
  std::vector<size_t> first_tokens_;  // of each sequence
  Buffer scratch_;
};

}  // namespace kvtide
