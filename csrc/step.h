// Step and StepResult of step.py, and the shape that a step must fit.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace kvtide {

struct Shape {
  int layers, heads, kv_heads, head_dim;
  int blocks;  // in the pool
  float epsilon;

  void check() const;
  size_t layer_stride() const { return size_t(kv_heads) * 2 * kPageRows * head_dim; }
  size_t block_stride() const { return layers * layer_stride(); }
};

// Copies, so that no other thread can change what has been checked.
struct Step {
  std::vector<int32_t> tokens, positions, slots, token_counts, row_counts, block_tables;
  std::vector<Draw> draws;
  std::vector<Edit> edits;

  void check(const Shape& shape, int embeddings, int vocab) const;
};

struct StepResult {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  size_t width = 0;  // of the next two
  std::vector<int32_t> top_tokens;
  std::vector<float> top_logprobs;
};

}  // namespace kvtide
