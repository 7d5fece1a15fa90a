// Runs one group's attention in a step, a layer at a time.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "attention/plan.h"
#include "attention/rotations.h"
#include "attention/shape.h"
#include "memory.h"
#include "threads.h"

namespace kvtide {

// What all groups share.
struct AttentionContext {
  const AttentionKernels& kernels;
  ThreadPool& threads;
  const Pool pool;
  const float epsilon;
  Buffer staged = {}, scratch = {}, observer_scratch = {};
};

struct GroupSettings {
  bool share_pages = true;           // whether sequences with the same pages read them together
  std::vector<float> profile = {};   // for coded pages, as in Attention
  std::vector<bool> uses_rope = {};  // for each layer; if empty, all do
  bool may_round = false;            // whether it may round more coarsely than float32, to be faster
};

struct QueryScaling {
  std::optional<float> scale = {};  // by default 1 / sqrt(head_dim)
  // Queries grow by 1 + beta * ln(1 + floor(position / period)), as in Llama 4.
  float beta = 0;
  int period = INT32_MAX;
};

// An empty vector is absent.
struct AttentionLayer {
  int group, index;  // whose pages it reads
  int window;
  std::vector<float> query_gain = {}, key_gain = {};
  QueryScaling scaling = {};
  std::vector<float> sinks = {};
  bool value_norm = false;
  bool has_keys = true;                // otherwise it has only queries, and stores nothing
  std::optional<bool> uses_rope = {};  // by default as GroupSettings says of the keys that it reads

  int input_width(const Shape& shape) const {
    return (shape.split_heads() + (has_keys ? 2 * shape.kv_heads : 0)) * shape.head_dim;
  }
};

// AttentionLayers checks what it is given, and describes the methods.
class PagedAttention {
 public:
  PagedAttention(AttentionContext& context, const Shape& shape, const Rotations& rotations, GroupSettings settings);

  const Shape& shape() const { return shape_; }
  void plan(const Step& step, size_t group);
  // With `has_budgets`, it only stores the tokens that have one. It returns the layer as the kernels saw it.
  Attention run(const AttentionLayer& layer, float* qkv, float* mixed, bool only_drawn, bool has_budgets);
  bool is_in_range(int sequence) const;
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

  bool keys_turn(int layer) const { return settings_.uses_rope.empty() || settings_.uses_rope[layer]; }
  Attention describe_coding(int layer, const int32_t* positions, const float* rotations) const;
  void scale_queries(const QueryScaling& scaling);
  const AttentionPlan& plan_dense(int window, bool has_budgets);
  size_t plan_listed(const AttentionLayer& layer);
  Attention describe(const AttentionLayer& layer, float* qkv, float* mixed);
  Attention listed(Attention attention, int kv_head) const;
  void store(const Attention& dense, int layer);
  void observe(const Attention& dense, int layer, float* scratch, size_t thread_stride);

  AttentionContext& context_;
  const AttentionKernels& kernels_ = context_.kernels;
  ThreadPool& threads_ = context_.threads;
  uint16_t* const pool_ = reinterpret_cast<uint16_t*>(context_.pool.data);
  const Shape shape_;
  const Rotations& rotations_;
  const GroupSettings settings_;
  const int partial_stride_;
  const AttentionPlan::Limits limits_;
  std::vector<float> no_turn_;  // the cosines and sines of a layer without RoPE

  const Step* step_ = nullptr;
  const GroupRows* rows_ = nullptr;
  std::span<const PageLists> page_lists_;
  std::vector<Token> tokens_;
  std::vector<int> first_tokens_;                          // for each sequence
  std::map<std::pair<int, bool>, DensePlan> dense_plans_;  // one serves all layers and heads that plan alike
  std::vector<AttentionPlan> head_plans_;                  // of the page lists, made anew for each layer
  std::vector<ForHead<AttentionTask>> listed_tasks_;
  std::vector<ForHead<Query>> listed_split_;
  std::vector<const PageLists*> observed_;
  std::vector<float> query_scales_;
};

}  // namespace kvtide
