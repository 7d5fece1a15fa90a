#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "require.h"

namespace kvtide {
namespace {

constexpr int kTaskRows = 4;

// Writes the experts with the highest logits, highest first. They are distinct even if logits are NaN.
void choose(std::span<const float> logits, std::span<int> chosen) {
  for (size_t expert = 0; expert < logits.size(); ++expert) {
    size_t place = std::min(expert, chosen.size());
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
      if (place < chosen.size()) chosen[place] = chosen[place - 1];
    }
    if (place < chosen.size()) chosen[place] = int(expert);
  }
}

void weigh(const ExpertLayer& layer, std::span<const float> logits, std::span<const int> chosen, float* weights) {
  const float highest = logits[chosen[0]];
  for (int rank = 0; rank < layer.top_k; ++rank) weights[rank] = std::exp(logits[chosen[rank]] - highest);
  float total = 0;
  if (layer.renormalize) {
    total = std::accumulate(weights, weights + layer.top_k, 0.0f);
  } else {
    for (const float logit : logits) total += std::exp(logit - highest);
  }
  for (int rank = 0; rank < layer.top_k; ++rank) weights[rank] *= layer.scale / total;
}

bool are_alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.gated == b.gated && a.inputs == b.inputs && a.outputs == b.outputs;
}

}  // namespace

void ExpertLayer::check() const {
  require(!router.matrix.gated && !router.matrix.smoothing, "a router must be neither gated nor quantized");
  require(gate_ups.size() == size_t(router.matrix.outputs) && downs.size() == gate_ups.size(),
          "each of the router's outputs needs one expert");
  require(top_k >= 1 && top_k <= router.matrix.outputs, "top_k must be from 1 to the number of experts");
  const Matrix &gate_up = gate_ups[0], &down = downs[0];
  require(gate_up.gated && !down.gated && gate_up.inputs == router.matrix.inputs && down.inputs == gate_up.outputs,
          "an expert is a gated product of the router's inputs, then a plain product of that");
  for (size_t expert = 1; expert < gate_ups.size(); ++expert) {
    require(are_alike(gate_ups[expert], gate_up) && are_alike(downs[expert], down),
            "a layer's experts must have one shape and format");
    require(!gate_up.smoothing ||
                std::equal(gate_up.smoothing, gate_up.smoothing + gate_up.inputs, gate_ups[expert].smoothing),
            "a layer's experts share their quantized inputs, so they need the same smoothing");
  }
}

void Experts::run(const ExpertLayer& layer, const float* x, const float* residual, float* y, int rows) {
  if (rows == 0) return;
  require(int64_t(rows) * layer.top_k <= INT32_MAX, "a step has too many tokens");
  group_by_expert(layer, route(layer, x, rows));
  matrices_.multiply_all(gate_ups_, sorted_inputs_);
  matrices_.multiply_all(downs_);
  const int width = round_up(layer.downs[0].outputs, kGroup);
  threads_.run(ceil_div(rows, kTaskRows), [&](int task, int) {
    for (size_t row = task * kTaskRows; row < size_t(std::min((task + 1) * kTaskRows, rows)); ++row) {
      kernels_.add_weighted(&outputs_[row * layer.top_k], &weights_[row * layer.top_k], layer.top_k,
                            residual ? residual + row * width : nullptr, y + row * width, width);
    }
  });
}

// Chooses and weighs each row's experts, and stages the row once for all of them. Returns the staged rows.
Experts::StagedRows Experts::route(const ExpertLayer& layer, const float* x, int rows) {
  Product router = layer.router;
  router.x = x;
  router.rows = rows;
  router.y = logits_.reserve<float>(rows * router.y_stride);
  matrices_.multiply(router);

  Product input = router;
  input.matrix = layer.gate_ups[0];
  input.block_rows = 1;
  const size_t stride = size_t(input.matrix.groups) * kernels_.tiling(input.matrix.format, 1).staged_bytes;
  input.staged = staged_.reserve<uint8_t>(rows * stride);
  chosen_.resize(size_t(rows) * layer.top_k);
  weights_.resize(chosen_.size());
  threads_.run(ceil_div(rows, kTaskRows), [&](int task, int) {
    for (int row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, rows); ++row) {
      const std::span<const float> logits(router.y + row * router.y_stride, layer.gate_ups.size());
      const std::span chosen(&chosen_[row * layer.top_k], layer.top_k);
      choose(logits, chosen);
      weigh(layer, logits, chosen, &weights_[row * layer.top_k]);
      kernels_.stage_row(input, row);
    }
  });
  return {input.staged, stride};
}

// A counting sort of the choices, so that each expert's rows are consecutive and form one product.
void Experts::group_by_expert(const ExpertLayer& layer, StagedRows inputs) {
  const size_t inner_stride = round_up(layer.gate_ups[0].outputs, kGroup);
  // Widths are round numbers: without the extra group, rows would share cache sets.
  const size_t output_stride = round_up(layer.downs[0].outputs, kGroup) + kGroup;
  float* inner = activations_.reserve<float>(chosen_.size() * (inner_stride + output_stride));
  float* outputs = inner + chosen_.size() * inner_stride;

  next_places_.assign(layer.gate_ups.size(), 0);
  for (const int expert : chosen_) ++next_places_[expert];
  gate_ups_.clear();
  downs_.clear();
  for (int expert = 0, first = 0; expert < int(next_places_.size()); ++expert) {
    const int rows = std::exchange(next_places_[expert], first);
    if (rows == 0) continue;
    float* own = inner + first * inner_stride;
    gate_ups_.push_back({.matrix = layer.gate_ups[expert], .y = own, .y_stride = inner_stride, .rows = rows});
    downs_.push_back({.matrix = layer.downs[expert],
                      .x = own,
                      .y = outputs + first * output_stride,
                      .y_stride = output_stride,
                      .rows = rows});
    first += rows;
  }

  sorted_inputs_.resize(chosen_.size());
  outputs_.resize(chosen_.size());
  for (size_t choice = 0; choice < chosen_.size(); ++choice) {
    const int place = next_places_[chosen_[choice]]++;
    sorted_inputs_[place] = inputs.data + choice / layer.top_k * inputs.stride;
    outputs_[choice] = outputs + place * output_stride;
  }
}

}  // namespace kvtide
