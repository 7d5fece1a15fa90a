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

int Model::add_table(const Source& source, size_t rows, size_t inputs) {
  const auto turn = take_turn();
  return matrices_.borrow(source, rows, inputs);
}

int Model::add_codes(const Scheme& scheme, size_t rows, size_t inputs, bool gated, std::span<const int32_t> order) {
  const auto turn = take_turn();
  return matrices_.add_codes(scheme, rows, inputs, gated, order);
}

void Model::place_codes(int matrix, std::span<const uint8_t> data) {
  const auto turn = take_turn();
  matrices_.place(matrix, data);
}

int Model::join_matrices(std::span<const int> parts, bool gated) {
  const auto turn = take_turn();
  return matrices_.join(parts, gated);
}

size_t Model::packed_bytes(const Scheme& scheme, size_t rows, size_t inputs, bool gated) {
  const Matrix matrix = describe_codes(kernels_, scheme, rows, inputs, gated);
  return matrix.panels * matrix.panel_bytes;
}

void Model::pack_codes(const Scheme& scheme, size_t inputs, bool gated, const CodeArrays& arrays,
                       std::span<uint8_t> target) {
  kvtide::pack_codes(kernels_, scheme, inputs, gated, arrays, target);
}

size_t Model::weight_bytes() {
  const auto turn = take_turn();
  return matrices_.bytes();
}

void Model::move_rows(std::span<const int64_t> sources, std::span<const int64_t> targets) {
  const auto turn = take_turn();
  attention_.move_rows(sources, targets);
  threads_.rest();
}

void Model::note_copy(int source, int target) {
  const auto turn = take_turn();
  attention_.note_copy(source, target);
}

size_t Model::sketch_bytes() {
  const auto turn = take_turn();
  return attention_.sketch_bytes();
}

std::unique_lock<std::mutex> Model::take_turn() {
  require(!threads_.is_forked(), "a model does not survive a fork; load it in the process that uses it");
  return std::unique_lock(mutex_);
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
  recurrences_.plan(step);
  attention_.plan(step);
  step_ = &step;
  values_.start_step(step.tokens.size(), step.draws.size());
  for (int number = 0; number < values_.size(); ++number) {
    values_.compute(number);
    if (!gate_logits.empty()) run_gates(number, gate_logits);
  }
  StepResult result = sample(logits);
  result.overflow_reads = attention_.finish();
  result.out_of_range = attention_.out_of_range();
  threads_.rest();
  return result;
}

void Model::run_gates(int x, std::span<float> gate_logits) {
  for (size_t layer = 0; layer < gates_.size(); ++layer) {
    if (gates_[layer].x != x) continue;
    Product product = gates_[layer].product;
    product.x = values_.rows(x);
    product.rows = int(step_->tokens.size());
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
  const int count = int(draws.size()), batch = count ? ceil_div(count, ceil_div(count, kHeadRows)) : 0;
  const size_t stride = product.y_stride += kGroup;  // vocabularies are round numbers: rows would share cache sets
  float* scratch = logits_memory_.reserve<float>((kScratchRows * threads_.size() + batch) * stride);
  product.y = scratch + kScratchRows * threads_.size() * stride;
  for (int first = 0; first < count; first += batch) {
    product.x = {row_of(head_input_, first), values_.rows(head_input_).stride};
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
