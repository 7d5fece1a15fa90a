// Runs a mixture of experts: routes each row, groups the rows by expert, and adds up each row's results.
#pragma once

#include <vector>

#include "matrices.h"

namespace kvtide {

struct ExpertLayer {
  Product router;  // its norm is also the experts'
  std::vector<Matrix> gate_ups, downs;
  int top_k;
  bool renormalize;  // whether the softmax is over the chosen experts only
  float scale;

  void check() const;
};

// A row's result depends on no other row and on no thread: products never do, a tie goes to the expert with the lower
// number, and a row's experts are added in order of their logits.
class Experts {
 public:
  Experts(const Kernels& kernels, ThreadPool& threads, Matrices& matrices)
      : kernels_(kernels), threads_(threads), matrices_(matrices) {}

  // y = residual + scale * the weighted sum of the chosen experts' outputs. The residual is optional.
  void run(const ExpertLayer& layer, const float* x, const float* residual, float* y, int rows);
  // The experts whose weights the last run read.
  size_t num_chosen() const { return downs_.size(); }

 private:
  struct StagedRows {
    const uint8_t* data;
    size_t stride;
  };

  StagedRows route(const ExpertLayer& layer, const float* x, int rows);
  void group_by_expert(const ExpertLayer& layer, StagedRows inputs);

  const Kernels& kernels_;
  ThreadPool& threads_;
  Matrices& matrices_;

  // A choice is one of a row's experts. These are [row][top_k].
  std::vector<int> chosen_;
  std::vector<float> weights_;
  std::vector<const float*> outputs_;

  std::vector<int> next_places_;               // for each expert, while the choices are sorted
  std::vector<const uint8_t*> sorted_inputs_;  // the choices' staged rows, by expert
  std::vector<Product> gate_ups_, downs_;      // of the experts that have rows
  Buffer logits_, staged_, activations_;
};

}  // namespace kvtide
