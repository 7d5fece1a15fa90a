// Runs a mixture of experts: routes each row, groups the rows by expert, and adds up each row's results.
#pragma once

#include <vector>

#include "matrices.h"

namespace kvtide {

// ExpertsSpec of layers.py.
struct Routing {
  int top_k;
  bool renormalize;  // whether the chosen experts' shares sum to 1
  bool sigmoid_scores = false;
  int groups = 1, kept_groups = 1;
};

struct ExpertLayer {
  Product router;
  std::vector<Product> gate_ups, downs;  // all gate_ups have the same norm
  Routing routing;
  float scale;
  const float *choice_bias = nullptr, *gains = nullptr;  // optional
  bool shares_inputs = true;                             // one staged copy of a row serves every expert

  void check() const;
  bool are_staged_alike() const;
};

// A row's result depends on no other row and on no thread: products never do, a tie goes to the expert with the lower
// number, and a row's experts are added in the order in which they were chosen.
class Experts {
 public:
  Experts(const Kernels& kernels, ThreadPool& threads, Matrices& matrices)
      : kernels_(kernels), threads_(threads), matrices_(matrices) {}

  // y = residual + scale * the weighted sum of the chosen experts' outputs. The residual is optional.
  void run(const ExpertLayer& layer, Rows x, Rows routed_by, const float* residual, float* y, int rows);
  // The experts whose weights the last run read.
  size_t num_chosen() const { return downs_.size(); }

 private:
  struct StagedRows {
    const uint8_t* data;
    size_t stride;  // 0 if the experts stage their own
  };

  StagedRows route(const ExpertLayer& layer, Rows x, Rows routed_by, int rows);
  std::span<const float> rank(const ExpertLayer& layer, std::span<const float> logits, int thread);
  void group_by_expert(const ExpertLayer& layer, Rows x, StagedRows inputs);

  const Kernels& kernels_;
  ThreadPool& threads_;
  Matrices& matrices_;

  // A choice is one of a row's experts. These are [row][top_k].
  std::vector<int> chosen_;
  std::vector<float> weights_;
  std::vector<const float*> outputs_;

  std::vector<float> merits_;     // [thread][experts, groups]: what they are chosen by
  std::vector<int> kept_groups_;  // [thread][groups]

  std::vector<int> next_places_;               // for each expert, while the choices are sorted
  std::vector<const uint8_t*> sorted_inputs_;  // the choices' staged rows, by expert, if they share them
  std::vector<Product> gate_ups_, downs_;      // of the experts that have rows
  Buffer logits_, staged_, activations_;
};

}  // namespace kvtide
