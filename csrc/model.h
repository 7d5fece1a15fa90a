// A decoder that Python records once, as operations on numbered values, and then runs a step at a time.
#pragma once

#include <mutex>
#include <optional>
#include <span>

#include "attention/layers.h"
#include "experts.h"
#include "matrices.h"
#include "recurrences.h"
#include "values.h"

namespace kvtide {

// A value, which a gain normalizes unless it is empty.
struct Input {
  int value;
  std::vector<float> gain;
};

// Linear of operands.py, with a matrix for each expert.
struct Projection {
  std::vector<int> matrices;
  std::vector<float> bias;
  float scale;
};

// Experts of operands.py.
struct Mixture {
  Projection router, gate_up, down;
  Activation activation;
  Routing routing;
  std::vector<float> choice_bias, gains;
};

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
  // One that only `embed` reads. The source must outlive the model.
  int add_table(const Source& source, size_t rows, size_t inputs);
  // As in Matrices.
  int add_codes(const Scheme& scheme, size_t rows, size_t inputs, bool gated, std::span<const int32_t> order);
  void place_codes(int matrix, std::span<const uint8_t> data);
  int join_matrices(std::span<const int> parts, bool gated);
  // These two wait for nothing, so many threads can pack at once.
  size_t packed_bytes(const Scheme& scheme, size_t rows, size_t inputs, bool gated);
  void pack_codes(const Scheme& scheme, size_t inputs, bool gated, const CodeArrays& arrays, std::span<uint8_t> target);
  size_t weight_bytes();

  // The operations of ops.py. Each returns the number of its result. A product's gain normalizes its input first, and a
  // residual of -1 is none. `places` are those of StateLayout.
  int embed(int matrix, float scale);
  int norm(int x, Vector gain, int run, float epsilon);
  int linear(int x, Vector gain, int matrix, Vector bias, int residual, float scale, Activation activation = {});
  int linear_by_head(int x, std::span<const int> matrices);
  int columns(int x, int start, int stop);
  int join(std::span<const int> parts);
  int add(int x, int y, float scale);
  int gate(int x, int by, Squash squash);
  int attend(int qkv, AttentionLayer layer);
  int convolve(int x, std::span<const int32_t> places, Vector weights, Vector bias, Squash squash);
  int scan(int qkv, int rates, std::span<const int32_t> places, Scan scan, Vector decay, Vector step_bias, Vector skip);
  int experts(Input x, Input routed_by, const Mixture& mixture, int residual);
  int select(int x);
  // Ends the recording: the draws are sampled from this product.
  void head(int x, Vector gain, int matrix, float scale, std::optional<float> cap = {});

  // Gives a layer gates, or other ones: a product of the value `x`, with an output for each KV head.
  void set_gate(int layer, int x, Vector gain, int matrix, Vector bias);

  // `logits`, unless empty, gets a copy of the draws' logits, and `gate_logits` those of [tokens, layers, KV heads].
  StepResult run(const Step& step, std::span<float> logits = {}, std::span<float> gate_logits = {});

  // Copies rows, as if in order. An address is page * kPageRows + offset.
  void move_rows(std::span<const int64_t> sources, std::span<const int64_t> targets);

  // As in AttentionLayers.
  void note_copy(int source, int target);
  size_t sketch_bytes();

  // These do not wait for a step to end.
  void note_write(int block) { attention_.note_write(block); }
  void quantize_block(int group, std::span<const uint16_t> halves, int first_position,
                      std::span<uint16_t> block) const {
    attention_.quantize_block(group, halves, first_position, block);
  }

 private:
  // Columns of a value, and where they go in another.
  struct Piece {
    int value, start, width, place;
  };

  struct Gate {
    int x = -1;
    Product product{};
  };

  std::unique_lock<std::mutex> take_turn();
  template <class Write>
  int define_by_row(ValueShape shape, Write write);
  int assemble(const std::vector<Piece>& pieces, int width);
  int whole(int value);
  void use_residual(int residual, ValueShape shape);
  Product describe_product(int x, Vector gain, int matrix, Vector bias, float scale = 1, Activation activation = {});
  std::vector<Product> describe_products(std::span<const int> matrices, Vector biases, float scale, Activation);
  const float* row_of(int value, size_t row) const { return values_.data(value) + row * values_.rows(value).stride; }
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
  Recurrences recurrences_{kernels_, threads_, pool_};
  AttentionLayers attention_;

  Values values_;
  std::vector<Gate> gates_;  // for each layer of the first group
  std::optional<Product> head_;
  int head_input_ = -1, embeddings_ = INT32_MAX;

  const Step* step_ = nullptr;
  Buffer logits_memory_, gate_memory_;
};

}  // namespace kvtide
