// The DRAW and EDIT contract of step.py. Rows are padded to whole groups with logits of -inf; nothing is sorted.
#pragma once

#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

constexpr float kFloatMax = __FLT_MAX__;

KVTIDE_INLINE Floats group_peaks(const float* row) {
  Floats peaks = load(row);
  KVTIDE_UNROLL
  for (int at = kLanes; at < kGroup; at += kLanes) peaks = max(peaks, load(row + at));
  return peaks;
}

// The first of the highest.
inline int argmax(const float* row, int size) {
  Floats peaks = splat(-kInfinity);
  Ints groups{};
  for (int at = 0; at < size; at += kGroup) {
    const Floats found = group_peaks(row + at);
    groups = found > peaks ? splat(at) : groups;
    peaks = max(found, peaks);
  }
  const float highest = max_across(peaks)[0];
  int first = size;
  for (int lane = 0; lane < kLanes; ++lane) first = peaks[lane] == highest ? min(first, groups[lane]) : first;
  while (first < size && row[first] != highest) ++first;
  return first < size ? first : 0;  // NaN equals nothing
}

// Sums term(at) over the row's vectors. Floats add up a stretch and a double the stretches, which keeps small terms.
template <class Term>
KVTIDE_INLINE double sum_row(int size, const Term& term) {
  constexpr int kStretch = 64 * kLanes;
  double total = 0;
  for (int first = 0; first < size; first += kStretch) {
    Pair sums{};
    for (int at = first; at < min(first + kStretch, size); at += kPanelWidth) {
      sums = {sums.first + term(at), sums.second + term(at + kLanes)};
    }
    total += sum_across(sums.first + sums.second)[0];
  }
  return total;
}

inline void find_likeliest(const float* logits, int vocab, int count, int32_t* tokens) {
  int found = 0;
  for (int first = 0; first < vocab; first += kGroup) {
    if (found == count && !(max_across(group_peaks(logits + first))[0] > logits[tokens[count - 1]])) continue;
    for (int token = first; token < min(first + kGroup, vocab); ++token) {
      if (found == count && !(logits[token] > logits[tokens[count - 1]])) continue;
      int at = found < count ? found++ : count - 1;
      for (; at > 0 && logits[token] > logits[tokens[at - 1]]; --at) tokens[at] = tokens[at - 1];
      tokens[at] = token;
    }
  }
}

struct Candidates {
  float* logits;
  float* weights;
  int size;

  // Of those with a logit of at least `cut`: their number, or their weight.
  double measure(float cut, bool by_weight) const {
    const auto passing = [&](int at, Floats amounts) { return load(logits + at) >= cut ? amounts : Floats{}; };
    if (by_weight) return sum_row(size, [&](int at) { return passing(at, load(weights + at)); });
    return sum_row(size, [&](int at) { return passing(at, splat(1.0f)); });
  }

  // Copies those that are not far less likely than the best.
  Candidates shortlist(float* scratch) const {
    constexpr float kFloor = 0x1p-13f;
    Candidates kept{scratch, scratch + size, 0};
    for (int first = 0; first < size; first += kGroup) {
      if (max_across(group_peaks(weights + first))[0] < kFloor) continue;
      for (int at = first; at < first + kGroup; ++at) {
        kept.logits[kept.size] = logits[at];
        kept.weights[kept.size] = weights[at];
        kept.size += weights[at] >= kFloor;
      }
    }
    for (; kept.size % kGroup; ++kept.size) kept.logits[kept.size] = -kInfinity, kept.weights[kept.size] = 0;
    return kept;
  }

  // The highest cut, not below `lowest`, whose measure reaches `wanted`: a bisection over the floats in their order.
  float find_cut(float lowest, float highest, double wanted, bool by_weight) const {
    const auto reorder = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    int64_t low = reorder(__builtin_bit_cast(int32_t, lowest)), high = reorder(__builtin_bit_cast(int32_t, highest));
    const auto as_float = [&](int64_t rank) { return __builtin_bit_cast(float, reorder(int32_t(rank))); };
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      if (measure(as_float(middle), by_weight) >= wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return as_float(low);
  }
};

inline int choose(float* logits, int vocab, int size, const Draw& draw, float* scratch) {
  const int best = argmax(logits, vocab);
  const float highest = logits[best];
  if (draw.temperature == 0 || !(highest > -kInfinity)) return best;

  const Candidates all{logits, scratch, size};
  const float sharpness = min(kLog2E / draw.temperature, kFloatMax);
  for (int at = 0; at < size; at += kLanes) store(all.weights + at, exp2((load(logits + at) - highest) * sharpness));

  float cut = -kFloatMax;
  const bool has_top_k = draw.top_k > 0 && draw.top_k < vocab, has_top_p = draw.top_p < 1;
  if (has_top_k || has_top_p) {
    const Candidates few = all.shortlist(scratch + size);
    const auto raise_cut = [&](double wanted, bool by_weight) {
      cut = (few.measure(cut, by_weight) >= wanted ? few : all).find_cut(cut, highest, wanted, by_weight);
    };
    if (constexpr int kFew = 128; has_top_k && draw.top_k <= kFew) {
      int32_t likeliest[kFew];
      find_likeliest(logits, vocab, draw.top_k, likeliest);
      cut = max(logits[likeliest[draw.top_k - 1]], cut);
    } else if (has_top_k) {
      raise_cut(draw.top_k, false);
    }
    if (has_top_p) raise_cut(draw.top_p * all.measure(cut, true), true);
  }

  const double total = sum_row(size, [&](int at) {
    const Floats weights = load(all.weights + at);
    const Floats kept = load(logits + at) >= cut && weights >= draw.min_p ? weights : Floats{};
    store(all.weights + at, kept);
    return kept;
  });
  double remaining = draw.uniform * total;
  // Rounding can leave a sliver beyond the last token, so both searches settle for the last that has weight.
  int group = best - best % kGroup, last_kept = best;
  double passed = 0;
  for (int first = 0; first < size && remaining >= passed; first += kGroup) {
    const double weight = sum_row(kGroup, [&](int at) { return load(all.weights + first + at); });
    if (weight == 0) continue;
    remaining -= passed;
    group = first;
    passed = weight;
  }
  for (int token = group; token < min(group + kGroup, vocab) && remaining >= 0; ++token) {
    if (all.weights[token] == 0) continue;
    last_kept = token;
    remaining -= all.weights[token];
  }
  return last_kept;
}

inline void sample(float* logits, int vocab, const Draw& draw, const Edit* edits, const Outcome& outcome,
                   float* scratch) {
  const int size = (vocab + kGroup - 1) / kGroup * kGroup;
  for (int at = vocab; at < size; ++at) logits[at] = -kInfinity;
  int token = draw.forced;
  if (token < 0) {
    float* edited = draw.num_edits ? static_cast<float*>(std::memcpy(scratch, logits, size * sizeof(float))) : logits;
    for (const Edit* edit = edits; edit < edits + draw.num_edits; ++edit) {
      const float old = logits[edit->token];
      const float changed = (old > 0 ? old / edit->penalty : old * edit->penalty) + edit->bias;
      // A ban holds even where an extreme penalty has overflowed, and no logit may become +inf.
      edited[edit->token] = edit->bias == -kInfinity ? -kInfinity : min(changed, kFloatMax);
    }
    token = choose(edited, vocab, size, draw, scratch + size);
  }
  *outcome.token = token;
  if (draw.num_logprobs < 0) return;

  const float highest = logits[argmax(logits, vocab)];
  const double total = sum_row(size, [&](int at) { return exp2((load(logits + at) - highest) * kLog2E); });
  const float log_total = float(__builtin_log(total));
  *outcome.logprob = logits[token] - highest - log_total;
  const int count = min(draw.num_logprobs, vocab);
  if (count) find_likeliest(logits, vocab, count, outcome.top_tokens);
  for (int at = 0; at < count; ++at) outcome.top_logprobs[at] = logits[outcome.top_tokens[at]] - highest - log_total;
}

}  // namespace kvtide::KVTIDE_ISA
