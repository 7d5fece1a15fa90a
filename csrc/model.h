// A decoder that Python records once, as operations on numbered values, and then runs a step at a time.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <span>

#include "attention/layers.h"
#include "experts.h"
#include "matrices.h"

namespace kvtide {

// Every method checks its arguments, and throws std::invalid_argument before it changes anything that a step reads.
class Model {
 public:
  using Vector = std::span<const float>;  // empty where it is absent

  // The pool must outlive the model.
  Model(const Kernels& kernels, int threads, const Pool& pool, float epsilon);

  // As in AttentionLayers.
  int add_group(const Shape& shape, Rope rope, GroupSettings settings);
  void set_overflow(int first_block, int end_block);

  int add_matrix(const Source& source, size_t rows, size_t inputs, bool gated, Format format, Vector smoothing);
  size_t weight_bytes();

  // Each returns the number of its result. A gain normalizes the input first; a residual of -1 is none.
  // A scale multiplies the result before the residual is added.
  int embed(int matrix, float scale);
  int linear(int x, Vector gain, int matrix, Vector bias, int residual, float scale);
  int experts(int x, Vector gain, int router, std::span<const int> gate_ups, std::span<const int> downs, int top_k,
              bool renormalize, int residual, float scale);
  int attend(int qkv, AttentionLayer layer);
  int select(int x);
  // Ends the recording: the draws are sampled from this product.
  void head(int x, Vector gain, int matrix, float scale);

  // Gives a layer gates, or other ones: a product of the value `x`, with an output for each KV head.
  void set_gate(int layer, int x, Vector gain, int matrix, Vector bias);

  // `logits`, unless empty, gets a copy of the draws' logits, and `gate_logits` those of [tokens, layers, KV heads].
  StepResult run(const Step& step, std::span<float> logits = {}, std::span<float> gate_logits = {});

  // Copies rows, as if in order. An address is page * kPageRows + offset.
  void move_rows(std::span<const int64_t> sources, std::span<const int64_t> targets);

  // Does not wait for a step to end.
  void quantize_block(int group, std::span<const uint16_t> halves, int first_position,
                      std::span<uint16_t> block) const {
    attention_.quantize_block(group, halves, first_position, block);
  }

 private:
  struct Value {
    int width;
    bool per_draw;    // otherwise it has a row for each token
    size_t last_use;  // the number of the last value that is computed from it
    int slot = -1;    // in the activations' memory
    std::function<void(float* result)> compute;
    bool only_drawn = true;  // nothing reads the rows that no draw selects
  };

  struct Gate {
    int x = -1;
    Product product{};
  };

  std::unique_lock<std::mutex> take_turn();
  Value& use(int value, bool only_drawn = false);
  int define(int width, bool per_draw, std::function<void(float*)> compute);
  Product describe_product(int x, Vector gain, int matrix, float scale = 1);
  void use_residual(int residual, int width, bool per_draw);
  void assign_slots();
  float* data(int value) const { return activations_ + values_[value].slot * slot_floats_; }
  int rows(bool per_draw) const { return int(per_draw ? step_->draws.size() : step_->tokens.size()); }
  void run_gates(int x, std::span<float> gate_logits);
  StepResult sample(std::span<float> logits);
  void sample_masked(float* logits, const int32_t* allowed, Draw draw, const Edit*, const Outcome&, float* scratch);

  std::mutex mutex_;
  const Kernels& kernels_;
  const Pool pool_;
  const float epsilon_;
  ThreadPool threads_;
  Matrices matrices_;
  Experts experts_{kernels_, threads_, matrices_};
  AttentionLayers attention_;

  std::vector<Value> values_;
  std::vector<Gate> gates_;  // for each layer of the first group
  std::optional<Product> head_;
  int head_input_ = -1, embeddings_ = INT32_MAX, num_slots_ = 0;
  size_t widest_ = 0;

  const Step* step_ = nullptr;
  float* activations_ = nullptr;
  size_t slot_floats_ = 0;
  Buffer activation_memory_, logits_memory_, gate_memory_;
};

}  // namespace kvtide
