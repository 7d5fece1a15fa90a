// Step and StepResult of step.py, and the shape that a step must fit.
#pragma once

#include <span>
#include <vector>

#include "page_format.h"

namespace kvtide {

struct Shape {
  int layers, heads, kv_heads, head_dim;
  int blocks;  // in the pool
  float epsilon;
  int key_bits = 16, value_bits = 16;

  void check() const;
  int64_t pages() const { return int64_t(blocks) * layers * kv_heads; }
  PageFormat format() const { return describe_page(head_dim, key_bits, value_bits); }
  size_t page_stride() const { return format().bytes / sizeof(uint16_t); }
  size_t layer_stride() const { return kv_heads * page_stride(); }
  size_t block_stride() const { return layers * layer_stride(); }
};

// A head is numbered layer * kv_heads + kv_head.
struct PageLists {
  int sequence;
  std::vector<int32_t> pages, row_counts;
  int num_observers;
  std::span<float> attention;

  size_t width() const { return pages.size() / row_counts.size(); }
  const int32_t* of(int head) const { return pages.data() + head * width(); }
  void check(const Shape& shape, int num_tokens) const;
};

// Copies, so that no other thread can change what has been checked.
struct Step {
  std::vector<int32_t> tokens, positions, slots, token_counts, row_counts, block_tables;
  std::vector<Draw> draws;
  std::vector<Edit> edits;
  std::vector<PageLists> page_lists = {};
  std::vector<int32_t> masked_draws = {};
  std::span<const int32_t> allowed = {};  // a row of bits for each masked draw; any value is safe

  void check(const Shape& shape, int embeddings, int vocab) const;
};

struct StepResult {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  size_t width = 0;  // of the next two
  std::vector<int32_t> top_tokens;
  std::vector<float> top_logprobs;
  std::vector<int32_t> out_of_range;
};

}  // namespace kvtide
