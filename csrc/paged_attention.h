// Runs a step's attention, a layer at a time.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "attention_plan.h"
#include "memory.h"
#include "step.h"
#include "threads.h"

namespace kvtide {

struct AttentionSettings {
  std::vector<float> frequencies;  // of RoPE
  float rope_factor;
  bool share_pages;                             // whether sequences with the same pages read them together
  int trained_length = INT32_MAX;               // from this position on, angles are taken in double precision
  std::vector<float> profile = {}, turns = {};  // for coded pages, as in Attention
  std::vector<bool> uses_rope = {};             // for each layer; if empty, all do
};

struct QueryScaling {
  std::optional<float> scale = {};  // by default 1 / sqrt(head_dim)
  // Queries grow by 1 + beta * ln(1 + floor(position / period)), as in Llama 4.
  float beta = 0;
  int period = INT32_MAX;
};

struct AttentionLayer {
  int index, window;
  const float *query_gain, *key_gain;
  QueryScaling scaling = {};
};

class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, ThreadPool& threads, const Shape& shape, uint16_t* pool, AttentionSettings);

  // `step` must outlive the calls to `run`.
  void plan(const Step& step);
  // Rows are padded to whole groups. `qkv` is overwritten. `only_drawn` allows skipping tokens that no draw uses.
  void run(const AttentionLayer& layer, float* qkv, float* mixed, bool only_drawn = false);
  // The sequences for which a `run` since `plan` met a key or value that is out of range, as in pages.py.
  std::vector<int32_t> out_of_range() const;
  // Codes a dense float16 block. It touches neither the pool nor a step's state, so any thread may call it at any time.
  void quantize_block(std::span<const uint16_t> halves, int first_position, std::span<uint16_t> block) const;

 private:
  struct DensePlan {
    AttentionPlan plan;
    bool is_current = false;
  };
  // Work for one KV head of a sequence with page lists.
  template <class Work>
  struct ForHead {
    const Work* work;
    int kv_head;
  };
  struct Token {
    const PageLists* lists;  // null in a dense sequence
    int rows_after;          // in its sequence
    bool is_drawn;
    bool is_in_range = true;  // so far; in each layer one thread stores all of a token's heads
  };

  void compute_rotation(int position, float* cosines) const;
  Attention describe_coding(int layer, const int32_t* positions, const float* rotations) const;
  void scale_queries(const QueryScaling& scaling);
  const AttentionPlan& plan_dense(int window);
  size_t plan_listed(const AttentionLayer& layer);
  Attention describe(const AttentionLayer& layer, float* qkv, float* mixed);
  Attention listed(Attention attention, int kv_head) const;
  void store(const Attention& dense, int layer);
  void observe(const Attention& dense, int layer, float* scratch, size_t thread_stride);

  const Kernels& kernels_;
  ThreadPool& threads_;
  const Shape shape_;
  uint16_t* const pool_;
  const AttentionSettings settings_;
  const int partial_stride_;
  const AttentionPlan::Limits limits_;
  std::vector<float> no_turn_;  // the cosines and sines of a layer without RoPE

  const Step* step_ = nullptr;
  std::vector<Token> tokens_;
  std::vector<int> first_tokens_;          // for each sequence
  std::map<int, DensePlan> dense_plans_;   // by window; one serves all layers and heads
  std::vector<AttentionPlan> head_plans_;  // of the page lists, made anew for each layer
  std::vector<ForHead<AttentionTask>> listed_tasks_;
  std::vector<ForHead<Query>> listed_split_;
  std::vector<const PageLists*> observed_;
  std::vector<float> rotations_, query_scales_;
  Buffer staged_, scratch_, observer_scratch_;
};

}  // namespace kvtide
