// The cosines and sines by which RoPE turns a step's tokens.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "threads.h"

namespace kvtide {

struct Rope {
  std::vector<float> frequencies;
  float factor = 1;                // on the cosines and sines of the pairs that turn
  int trained_length = INT32_MAX;  // from this position on, angles are taken in double precision
  std::vector<float> turns = {};   // for coded pages, as in Attention

  bool operator==(const Rope&) const = default;

  // The sines follow the cosines.
  void compute(int position, float* cosines) const {
    const size_t half = frequencies.size();
    const auto fill = [&](auto steps) {
      for (size_t at = 0; at < half; ++at) {
        const auto angle = steps * frequencies[at];
        cosines[at] = frequencies[at] == 0 ? 1 : float(std::cos(angle)) * factor;
        cosines[half + at] = frequencies[at] == 0 ? 0 : float(std::sin(angle)) * factor;
      }
    };
    position < trained_length ? fill(float(position)) : fill(double(position));
  }
};

struct Rotations {
  const Rope rope;
  std::vector<float> table = {};  // [token][cosines, sines]

  void compute(std::span<const int32_t> positions, ThreadPool& threads) {
    const size_t width = 2 * rope.frequencies.size();
    table.resize(positions.size() * width);
    const auto rotate = [&](int token, int) { rope.compute(positions[token], &table[token * width]); };
    threads.run(int(positions.size()), rotate, positions.size() > 8);
  }
};

}  // namespace kvtide
