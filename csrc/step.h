// Step and StepResult of step.py, and the pool that a step works in.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace kvtide {

struct Pool {
  uint8_t* data;  // aligned for floats, as is each block
  int blocks;
  size_t block_bytes;
};

constexpr int kNoBlock = -1;

// One group's.
struct GroupRows {
  std::vector<int32_t> slots, row_counts, block_tables;
};

// A head is numbered layer * kv_heads + kv_head.
struct PageLists {
  int sequence;
  std::vector<int32_t> pages, row_counts;
  int num_observers;
  std::span<float> attention;

  size_t width() const { return pages.size() / row_counts.size(); }
  const int32_t* of(int head) const { return pages.data() + head * width(); }
};

// A step without any has a width of 0.
struct States {
  size_t width = 0;  // blocks in one state
  std::vector<int32_t> blocks = {}, sources = {}, targets = {};

  const int32_t* of(int state) const { return blocks.data() + state * width; }
};

// A step without any has no `pages`.
struct ReadBudgets {
  std::vector<int32_t> pages = {}, sequences = {};
};

// Copies, so that no other thread can change what has been checked.
struct Step {
  std::vector<int32_t> tokens, positions, token_counts;
  std::vector<GroupRows> rows;
  std::vector<Draw> draws;
  std::vector<Edit> edits;
  std::vector<PageLists> page_lists = {};
  std::vector<int32_t> masked_draws = {};
  std::span<const int32_t> allowed = {};  // a row of bits for each masked draw; any value is safe
  States states = {};
  ReadBudgets read_budgets = {};
  std::vector<int32_t> spare_blocks = {};

  // All but the rows, the page lists, the budgets and the spare blocks, which attention checks.
  void check(int pool_blocks, int embeddings, int vocab) const;
};

struct OverflowReads {
  int64_t hits = 0, misses = 0, bytes = 0;
};

struct StepResult {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  size_t width = 0;  // of the next two
  std::vector<int32_t> top_tokens;
  std::vector<float> top_logprobs;
  std::vector<int32_t> out_of_range;
  OverflowReads overflow_reads;
};

}  // namespace kvtide
