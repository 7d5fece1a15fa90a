#include "model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "require.h"

namespace kvtide {
namespace {

constexpr int kHeadRows = 64;    // logits exist for this many draws at a time
constexpr int kScratchRows = 5;  // of logits, for each thread that samples

size_t padded(int width) { return round_up(width, kGroup); }

float checked(float scale) {
  require(std::isfinite(scale), "a scale must be finite");
  return scale;
}

}  // namespace

Model::Model(const Kernels& kernels, int threads, const Pool& pool, float epsilon)
    : kernels_(kernels),
      pool_(pool),
      epsilon_(epsilon),
      threads_(threads),
      matrices_(kernels_, threads_),
      attention_(kernels_, threads_, pool, epsilon) {}

int Model::add_group(const Shape& shape, Rope rope, GroupSettings settings) {
  const auto turn = take_turn();
  require(!head_, "the recording has ended");
  const int group = attention_.add_group(shape, std::move(rope), std::move(settings));
  if (group == 0) gates_.resize(shape.layers);
  return group;
}

void Model::set_overflow(int first_block, int end_block) {
  const auto turn = take_turn();
  attention_.set_overflow(first_block, end_block);
}

int Model::add_matrix(const Source& source, size_t rows, size_t inputs, bool gated, Format format, Vector smoothing) {
  const auto turn = take_turn();
  return matrices_.pack(source, rows, inputs, gated, format, smoothing);
}

size_t Model::weight_bytes() {
  const auto turn = take_turn();
  return matrices_.bytes();
}

int Model::embed(int number, float scale) {
  const auto turn = take_turn();
  const Matrix matrix = matrices_.at(number);
  require(!head_, "the recording has ended");
  require(!matrix.gated, "an embedding cannot be gated");
  checked(scale);
  embeddings_ = std::min(embeddings_, matrix.outputs);
  return define(matrix.inputs, false, [=, this](float* result) {
    threads_.run(rows(false), [&](int token, int) {
      const std::span row(result + token * padded(matrix.inputs), matrix.inputs);
      kernels_.unpack_row(matrix, step_->tokens[token], row.data());
      for (float& number : row) number *= scale;
    });
  });
}

int Model::linear(int x, Vector gain, int matrix, Vector bias, int residual, float scale) {
  const auto turn = take_turn();
  Product product = describe_product(x, gain, matrix, scale);
  const int width = product.matrix.outputs;
  const bool per_draw = values_[x].per_draw;
  product.bias = matrices_.keep(bias, width, product.matrix.gated ? 2 : 1);
  require(!product.matrix.gated || (residual == -1 && scale == 1), "a gated product takes no residual and no scale");
  use_residual(residual, width, per_draw);
  return define(width, per_draw, [=, this](float* result) mutable {
    product.x = data(x);
    product.residual = residual == -1 ? nullptr : data(residual);
    product.y = result;
    product.rows = rows(per_draw);
    matrices_.multiply(product);
  });
}

int Model::experts(int x, Vector gain, int router, std::span<const int> gate_ups, std::span<const int> downs, int top_k,
                   bool renormalize, int residual, float scale) {
  const auto turn = take_turn();
  ExpertLayer layer{describe_product(x, gain, router), {}, {}, top_k, renormalize, checked(scale)};
  for (const int number : gate_ups) layer.gate_ups.push_back(matrices_.at(number));
  for (const int number : downs) layer.downs.push_back(matrices_.at(number));
  layer.check();
  const int width = layer.downs[0].outputs;
  const bool per_draw = values_[x].per_draw;
  use_residual(residual, width, per_draw);
  return define(width, per_draw, [=, this](float* result) {
    experts_.run(layer, data(x), residual == -1 ? nullptr : data(residual), result, rows(per_draw));
  });
}

int Model::attend(int qkv, AttentionLayer described) {
  const auto turn = take_turn();
  const Value& input = use(qkv);
  require(!input.per_draw, "attention needs queries, keys and values for every token");
  const int layer = attention_.add_layer(std::move(described), input.width);
  return define(attention_.output_width(layer), false, [=, this, number = values_.size()](float* result) {
    attention_.run(layer, data(qkv), result, values_[number].only_drawn);
  });
}

int Model::select(int x) {
  const auto turn = take_turn();
  require(!use(x, true).per_draw, "the draws' rows are already selected");
  const size_t stride = padded(values_[x].width);
  return define(values_[x].width, true, [=, this](float* result) {
    for (const Draw& draw : step_->draws) result = std::copy_n(data(x) + draw.token_index * stride, stride, result);
  });
}

void Model::head(int x, Vector gain, int matrix, float scale) {
  const auto turn = take_turn();
  const Product product = describe_product(x, gain, matrix, scale);
  require(values_[x].per_draw && !product.matrix.gated, "the head is a plain product of the draws' rows");
  assign_slots();
  head_ = product;
  head_input_ = x;
}

void Model::set_gate(int layer, int x, Vector gain, int number, Vector bias) {
  const auto turn = take_turn();
  const Matrix& matrix = matrices_.at(number);
  require(size_t(layer) < gates_.size(), "the pool has no such layer");
  require(size_t(x) < values_.size(), "there is no such value");
  require(values_[x].width == matrix.inputs && !values_[x].per_draw, "a gate needs its inputs for every token");
  require(matrix.outputs == attention_.shape(0).kv_heads && !matrix.gated,
          "a gate is a plain product with an output a KV head");
  Product product{};
  product.matrix = matrix;
  product.gain = matrices_.keep(gain, matrix.inputs);
  product.epsilon = epsilon_;
  product.bias = matrices_.keep(bias, matrix.outputs);
  product.y_stride = padded(matrix.outputs);
  gates_[layer] = {x, product};
}

void Model::move_rows(std::span<const int64_t> sources, std::span<const int64_t> targets) {
  const auto turn = take_turn();
  attention_.move_rows(sources, targets);
  threads_.rest();
}

std::unique_lock<std::mutex> Model::take_turn() {
  require(!threads_.is_forked(), "a model does not survive a fork; load it in the process that uses it");
  return std::unique_lock(mutex_);
}

Model::Value& Model::use(int value, bool only_drawn) {
  require(!head_, "the recording has ended");
  require(size_t(value) < values_.size(), "there is no such value");
  values_[value].last_use = values_.size();
  values_[value].only_drawn &= only_drawn;
  return values_[value];
}

int Model::define(int width, bool per_draw, std::function<void(float*)> compute) {
  require(!head_, "the recording has ended");
  widest_ = std::max(widest_, padded(width));
  values_.push_back({width, per_draw, values_.size(), -1, std::move(compute)});
  return int(values_.size()) - 1;
}

Product Model::describe_product(int x, Vector gain, int matrix, float scale) {
  Product product{};
  product.scale = checked(scale);
  product.matrix = matrices_.at(matrix);
  require(use(x).width == product.matrix.inputs, "a value is not as wide as the matrix's inputs");
  product.gain = matrices_.keep(gain, product.matrix.inputs);
  product.epsilon = epsilon_;
  product.y_stride = padded(product.matrix.outputs);
  return product;
}

void Model::use_residual(int residual, int width, bool per_draw) {
  if (residual == -1) return;
  const Value& added = use(residual);
  require(added.width == width && added.per_draw == per_draw, "a residual must have the product's shape");
}

// A value takes the memory of one that is no longer needed, so a step works in a few buffers that stay in the cache.
void Model::assign_slots() {
  std::vector<size_t> busy_until;
  for (size_t number = 0; number < values_.size(); ++number) {
    auto free = std::ranges::find_if(busy_until, [&](size_t last_use) { return last_use < number; });
    if (free == busy_until.end()) free = busy_until.insert(free, 0);
    *free = values_[number].last_use;
    values_[number].slot = int(free - busy_until.begin());
  }
  num_slots_ = int(busy_until.size());
}

StepResult Model::run(const Step& step, std::span<float> logits, std::span<float> gate_logits) {
  const auto turn = take_turn();
  require(head_.has_value(), "the recording has no head yet");
  step.check(attention_.usable_pool().blocks, embeddings_, head_->matrix.outputs);
  require(logits.empty() || logits.size() == step.draws.size() * head_->matrix.outputs, "the logits do not fit");
  if (!gate_logits.empty()) {
    require(std::ranges::all_of(gates_, [](const Gate& gate) { return gate.x >= 0; }), "no gates are loaded");
    require(gate_logits.size() == step.tokens.size() * gates_.size() * attention_.shape(0).kv_heads,
            "the gate logits do not fit");
  }
  attention_.plan(step);
  step_ = &step;
  slot_floats_ = std::max(rows(false), rows(true)) * widest_;
  activations_ = activation_memory_.reserve<float>(num_slots_ * slot_floats_);
  for (int number = 0; number < int(values_.size()); ++number) {
    values_[number].compute(data(number));
    if (!gate_logits.empty()) run_gates(number, gate_logits);
  }
  StepResult result = sample(logits);
  result.out_of_range = attention_.out_of_range();
  threads_.rest();
  return result;
}

void Model::run_gates(int x, std::span<float> gate_logits) {
  for (size_t layer = 0; layer < gates_.size(); ++layer) {
    if (gates_[layer].x != x) continue;
    Product product = gates_[layer].product;
    product.x = data(x);
    product.rows = rows(false);
    product.y = gate_memory_.reserve<float>(product.rows * product.y_stride);
    matrices_.multiply(product);
    for (size_t token = 0; token < size_t(product.rows); ++token) {
      float* target = &gate_logits[(token * gates_.size() + layer) * product.matrix.outputs];
      std::copy_n(product.y + token * product.y_stride, product.matrix.outputs, target);
    }
  }
}

// Chooses from a masked copy, then reports on the choice from the model's own logits. Scratch: five padded rows.
void Model::sample_masked(float* logits, const int32_t* allowed, Draw draw, const Edit* edits, const Outcome& outcome,
                          float* scratch) {
  const int vocab = head_->matrix.outputs;
  std::fill_n(scratch, vocab, -INFINITY);
  for (int first = 0; first < vocab; first += 32) {  // the logits are padded to whole words
    uint32_t bits = allowed[first / 32];
    if (bits == UINT32_MAX) {
      std::copy_n(logits + first, 32, scratch + first);
      continue;
    }
    for (; bits; bits &= bits - 1) scratch[first + std::countr_zero(bits)] = logits[first + std::countr_zero(bits)];
  }
  const int num_logprobs = std::exchange(draw.num_logprobs, -1);
  kernels_.sample(scratch, vocab, draw, edits, outcome, scratch + padded(vocab));
  draw.forced = *outcome.token;
  draw.num_logprobs = num_logprobs;
  kernels_.sample(logits, vocab, draw, edits, outcome, scratch);
}

StepResult Model::sample(std::span<float> logits) {
  const std::vector<Draw>& draws = step_->draws;
  StepResult result;
  std::vector<const Edit*> edits{step_->edits.data()};
  for (const Draw& draw : draws) {
    result.width = std::max<size_t>(result.width, std::max(draw.num_logprobs, 0));
    edits.push_back(edits.back() + draw.num_edits);
  }
  std::vector<const int32_t*> masks(draws.size());
  for (size_t mask = 0; mask < step_->masked_draws.size(); ++mask) {
    masks[step_->masked_draws[mask]] = &step_->allowed[mask * ceil_div(head_->matrix.outputs, 32)];
  }
  result.tokens.resize(draws.size());
  result.logprobs.resize(draws.size());
  result.top_tokens.resize(draws.size() * result.width);
  result.top_logprobs.resize(draws.size() * result.width);

  Product product = *head_;
  const int count = rows(true), batch = count ? ceil_div(count, ceil_div(count, kHeadRows)) : 0;
  const size_t stride = product.y_stride += kGroup;  // vocabularies are round numbers: rows would share cache sets
  float* scratch = logits_memory_.reserve<float>((kScratchRows * threads_.size() + batch) * stride);
  product.y = scratch + kScratchRows * threads_.size() * stride;
  for (int first = 0; first < count; first += batch) {
    product.x = data(head_input_) + first * padded(product.matrix.inputs);
    product.rows = std::min(batch, count - first);
    matrices_.multiply(product);
    threads_.run(product.rows, [&](int row, int thread) {
      const size_t at = first + row, top = at * result.width;
      const int vocab = product.matrix.outputs;
      if (!logits.empty()) std::copy_n(product.y + row * stride, vocab, &logits[at * vocab]);
      const Outcome outcome{&result.tokens[at], &result.logprobs[at], result.top_tokens.data() + top,
                            result.top_logprobs.data() + top};
      float *own = product.y + row * stride, *spare = scratch + kScratchRows * thread * stride;
      if (masks[at]) return sample_masked(own, masks[at], draws[at], edits[at], outcome, spare);
      kernels_.sample(own, vocab, draws[at], edits[at], outcome, spare);
    });
  }
  return result;
}

}  // namespace kvtide
