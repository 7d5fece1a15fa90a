// Cuts a step's attention into tasks once, and runs them for each layer.
#pragma once

#include <span>
#include <vector>

#include "memory.h"
#include "step.h"
#include "threads.h"

namespace kvtide {

struct AttentionSettings {
  std::vector<float> frequencies;  // of RoPE
  float rope_factor;
  bool share_pages;  // whether sequences with the same pages read them together
};

struct AttentionLayer {
  int index, window;
  const float *query_gain, *key_gain;
};

class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, ThreadPool& threads, const Shape& shape, uint16_t* pool, AttentionSettings);

  // `step` must outlive the calls to `run`.
  void plan(const Step& step);
  // Rows are padded to whole groups. `qkv` is overwritten. `only_drawn` allows skipping tokens that no draw uses.
  void run(const AttentionLayer& layer, float* qkv, float* mixed, bool only_drawn = false);

 private:
  // One span of one sequence, for that sequence's few new tokens.
  struct SpanRead {
    int span;
    const int32_t* table;
    std::span<const int32_t> blocks;
    int first_query, num_queries;  // in `split_`
  };

  void compute_rotations();
  void add_task(std::span<const Query> queries, const int32_t* table, int first_span, int end_span);
  void add_span_tasks(std::vector<SpanRead>& reads);

  const Kernels& kernels_;
  ThreadPool& threads_;
  const Shape shape_;
  uint16_t* const pool_;
  const AttentionSettings settings_;
  const int task_queries_, partial_stride_;

  const Step* step_ = nullptr;
  std::vector<AttentionTask> tasks_;
  std::vector<bool> is_drawn_;  // for each token
  std::vector<Query> queries_;  // the tasks', end to end
  std::vector<Query> split_;    // those whose spans are separate tasks
  size_t num_partials_ = 0;
  std::vector<float> rotations_;
  Buffer scratch_;
};

}  // namespace kvtide
