#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "require.h"

namespace kvtide {
namespace {

constexpr int kTaskRows = 4;

// Writes the places of the highest merits, highest first. They are distinct even if merits are NaN.
void choose(std::span<const float> merits, std::span<int> chosen) {
  for (size_t at = 0; at < merits.size(); ++at) {
    size_t place = std::min(at, chosen.size());
    for (; place > 0 && merits[at] > merits[chosen[place - 1]]; --place) {
      if (place < chosen.size()) chosen[place] = chosen[place - 1];
    }
    if (place < chosen.size()) chosen[place] = int(at);
  }
}

// An expert's score, but for a divisor that all experts share.
struct Scores {
  std::span<const float> logits;
  bool is_sigmoid;
  float highest;  // of the logits that count

  float of(size_t expert) const {
    return is_sigmoid ? 1 / (1 + std::exp(-logits[expert])) : std::exp(logits[expert] - highest);
  }
  float divisor() const {
    if (is_sigmoid) return 1;
    float total = 0;
    for (size_t expert = 0; expert < logits.size(); ++expert) total += of(expert);
    return total;
  }
};

void weigh(const ExpertLayer& layer, std::span<const float> logits, std::span<const int> chosen, float* weights) {
  const auto logit = [&](int expert) { return logits[expert]; };
  const float highest =
      layer.routing.renormalize ? logit(std::ranges::max(chosen, {}, logit)) : std::ranges::max(logits);
  const Scores scores{logits, layer.routing.sigmoid_scores, highest};
  for (size_t rank = 0; rank < chosen.size(); ++rank) weights[rank] = scores.of(chosen[rank]);
  // All the chosen sigmoids may have underflowed.
  const float total =
      layer.routing.renormalize ? std::accumulate(weights, weights + chosen.size(), 0.0f) + 1e-20f : scores.divisor();
  for (size_t rank = 0; rank < chosen.size(); ++rank) {
    weights[rank] *= layer.scale / total;
    if (layer.gains) weights[rank] *= layer.gains[chosen[rank]];
  }
}

}  // namespace

void ExpertLayer::check() const {
  const int count = router.matrix.outputs;
  require(!router.matrix.gated && router.matrix.format <= Format::kFloat32,
          "a router must be neither gated nor quantized");
  require(gate_ups.size() == size_t(count) && downs.size() == gate_ups.size(),
          "each of the router's outputs needs one expert");
  require(routing.groups >= 1 && count % routing.groups == 0, "the experts must form equal groups");
  require(routing.kept_groups >= 1 && routing.kept_groups <= routing.groups, "from one to all groups must be kept");
  require(routing.top_k >= 1 && routing.top_k <= count / routing.groups * routing.kept_groups,
          "top_k must be from 1 to the number of experts that may be chosen");
  const Matrix &gate_up = gate_ups[0].matrix, &down = downs[0].matrix;
  require(!down.gated && down.inputs == gate_up.outputs, "an expert is a product, then a plain product of that");
  for (int expert = 1; expert < count; ++expert) {
    const Matrix& own = gate_ups[expert].matrix;
    require(are_alike(own, gate_up) && are_alike(downs[expert].matrix, down), "a layer's experts must have one shape");
    require(!gate_up.smoothing || !own.smoothing ||
                std::equal(gate_up.smoothing, gate_up.smoothing + gate_up.inputs, own.smoothing),
            "a layer's experts share their quantized inputs, so they need the same smoothing");
  }
}

bool ExpertLayer::are_staged_alike() const {
  const auto staging = [](const Matrix& matrix) {
    const Scheme& own = matrix.scheme;
    return std::tuple(matrix.format, own.bits, own.group, own.levels, own.zero, own.has_zeros, own.has_offsets);
  };
  return std::ranges::all_of(gate_ups, [&](const Product& own) {
    return !own.matrix.parts && !own.matrix.order && staging(own.matrix) == staging(gate_ups[0].matrix);
  });
}

void Experts::run(const ExpertLayer& layer, Rows x, Rows routed_by, const float* residual, float* y, int rows) {
  if (rows == 0) return;
  const int top_k = layer.routing.top_k;
  require(int64_t(rows) * top_k <= INT32_MAX, "a step has too many tokens");
  group_by_expert(layer, x, route(layer, x, routed_by, rows));
  matrices_.multiply_all(gate_ups_, sorted_inputs_);
  matrices_.multiply_all(downs_);
  const int width = round_up(layer.downs[0].matrix.outputs, kGroup);
  threads_.run(ceil_div(rows, kTaskRows), [&](int task, int) {
    for (size_t row = task * kTaskRows; row < size_t(std::min((task + 1) * kTaskRows, rows)); ++row) {
      kernels_.add_weighted(&outputs_[row * top_k], &weights_[row * top_k], top_k,
                            residual ? residual + row * width : nullptr, y + row * width, width);
    }
  });
}

// Chooses and weighs each row's experts, and stages the row once for all of them if it can. Returns the staged rows.
Experts::StagedRows Experts::route(const ExpertLayer& layer, Rows x, Rows routed_by, int rows) {
  Product router = layer.router;
  router.x = routed_by;
  router.rows = rows;
  router.y = logits_.reserve<float>(rows * router.y_stride);
  matrices_.multiply(router);

  Product input = layer.gate_ups[0];
  input.x = x;
  input.block_rows = 1;
  const size_t stride =
      layer.shares_inputs ? size_t(input.matrix.groups) * kernels_.tiling(input.matrix).staged_bytes : 0;
  input.staged = staged_.reserve<uint8_t>(rows * stride);
  const size_t top_k = layer.routing.top_k;
  chosen_.resize(rows * top_k);
  weights_.resize(chosen_.size());
  merits_.resize(threads_.size() * (layer.gate_ups.size() + layer.routing.groups));
  kept_groups_.resize(size_t(threads_.size()) * layer.routing.groups);
  threads_.run(ceil_div(rows, kTaskRows), [&](int task, int thread) {
    for (int row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, rows); ++row) {
      const std::span<const float> logits(router.y + row * router.y_stride, layer.gate_ups.size());
      const std::span chosen(&chosen_[row * top_k], top_k);
      choose(rank(layer, logits, thread), chosen);
      weigh(layer, logits, chosen, &weights_[row * top_k]);
      if (stride) kernels_.stage_row(input, row);
    }
  });
  return {input.staged, stride};
}

// Returns the merits by which the experts are chosen.
std::span<const float> Experts::rank(const ExpertLayer& layer, std::span<const float> logits, int thread) {
  const size_t count = logits.size(), groups = layer.routing.groups, kept = layer.routing.kept_groups;
  if (!layer.choice_bias && kept == groups) return logits;  // scores rise with them
  const std::span merits(&merits_[thread * (count + groups)], count), group_merits(merits.data() + count, groups);
  const Scores scores{logits, layer.routing.sigmoid_scores, std::ranges::max(logits)};
  const float divisor = scores.divisor();
  for (size_t expert = 0; expert < count; ++expert) {
    merits[expert] = scores.of(expert) / divisor + (layer.choice_bias ? layer.choice_bias[expert] : 0);
  }
  if (kept == groups) return merits;

  const size_t size = count / groups;
  for (size_t group = 0; group < groups; ++group) {
    const std::span own = merits.subspan(group * size, size);
    int best[2] = {};  // a group of one counts it twice, which keeps the groups' order
    choose(own, best);
    group_merits[group] = own[best[0]] + own[best[1]];
  }
  const std::span order(&kept_groups_[thread * groups], groups);
  choose(group_merits, order);
  for (const int group : order.subspan(kept)) std::ranges::fill(merits.subspan(group * size, size), -INFINITY);
  return merits;
}

// A counting sort of the choices, so that each expert's rows are consecutive and form one product.
void Experts::group_by_expert(const ExpertLayer& layer, Rows x, StagedRows inputs) {
  const size_t inner_stride = round_up(layer.gate_ups[0].matrix.outputs, kGroup);
  // Widths are round numbers: without the extra group, rows would share cache sets.
  const size_t output_stride = round_up(layer.downs[0].matrix.outputs, kGroup) + kGroup;
  const size_t copy_stride = inputs.stride ? 0 : layer.gate_ups[0].matrix.groups * kGroup;
  float* inner = activations_.reserve<float>(chosen_.size() * (inner_stride + output_stride + copy_stride));
  float* outputs = inner + chosen_.size() * inner_stride;
  float* copies = outputs + chosen_.size() * output_stride;

  next_places_.assign(layer.gate_ups.size(), 0);
  for (const int expert : chosen_) ++next_places_[expert];
  gate_ups_.clear();
  downs_.clear();
  for (int expert = 0, first = 0; expert < int(next_places_.size()); ++expert) {
    const int rows = std::exchange(next_places_[expert], first);
    if (rows == 0) continue;
    Product &gate_up = gate_ups_.emplace_back(layer.gate_ups[expert]), &down = downs_.emplace_back(layer.downs[expert]);
    gate_up.rows = down.rows = rows;
    gate_up.x = {copies + first * copy_stride, copy_stride};
    gate_up.y = inner + first * inner_stride;
    gate_up.y_stride = inner_stride;
    down.x = {gate_up.y, inner_stride};
    down.y = outputs + first * output_stride;
    down.y_stride = output_stride;
    first += rows;
  }

  sorted_inputs_.resize(inputs.stride ? chosen_.size() : 0);
  outputs_.resize(chosen_.size());
  for (size_t choice = 0; choice < chosen_.size(); ++choice) {
    const int place = next_places_[chosen_[choice]]++;
    const size_t row = choice / layer.routing.top_k;
    if (inputs.stride) sorted_inputs_[place] = inputs.data + row * inputs.stride;
    std::copy_n(x.data + row * x.stride, copy_stride, copies + place * copy_stride);
    outputs_[choice] = outputs + place * output_stride;
  }
}

}  // namespace kvtide
