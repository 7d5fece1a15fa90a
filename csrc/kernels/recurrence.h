// Convolution and Scan of operands.py, on some strips of one sequence's state.
#pragma once

#include "kernels/rows.h"
#include "simd/subnormals.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kStripVectors = kStripChannels / kLanes;
using StripRow = Floats[kStripVectors];

KVTIDE_INLINE float* strip_at(const StripTask& task, int state, int strip) {
  const StripPlace place = task.places[strip];
  return task.pool + task.blocks[state * task.state_blocks + place.block] * task.block_floats + place.offset;
}

inline void convolve(const Convolution& convolution, const StripTask& task, float* history) {
  const int past = convolution.taps - 1, first = task.first_strip * kStripChannels;
  const int width = (task.end_strip - task.first_strip) * kStripChannels;
  // A copy, since an early token's target may be the source.
  for (int at = 0; at < width; at += kStripChannels) {
    const float* strip = task.source < 0 ? nullptr : strip_at(task, task.source, (first + at) / kStripChannels);
    for (int row = 0; row < past; ++row) {
      for (int lane = 0; lane < kStripChannels; lane += kLanes) {
        store(history + row * width + at + lane, strip ? load(strip + row * kStripChannels + lane) : Floats{});
      }
    }
  }
  const float* inputs[kMaxTaps];  // oldest first
  for (int row = 0; row < past; ++row) inputs[row + 1] = history + row * width;
  for (int token = 0; token < task.tokens; ++token) {
    for (int row = 0; row < past; ++row) inputs[row] = inputs[row + 1];
    inputs[past] = task.x.data + token * task.x.stride + first;
    float* y = task.y + token * task.y_stride + first;
    for (int at = 0; at < width; at += kStripChannels) {
      prefetch_near(inputs[past] + task.x.stride + at);
      prefetch_near(y + task.y_stride + at);
      StripRow sums{};
      for (int tap = 0; tap <= past; ++tap) {
        const float* weights = convolution.weights + tap * convolution.weight_stride + first + at;
        KVTIDE_UNROLL
        for (int part = 0; part < kStripVectors; ++part) {
          sums[part] = fma(load(weights + part * kLanes), load(inputs[tap] + at + part * kLanes), sums[part]);
        }
      }
      KVTIDE_UNROLL
      for (int part = 0; part < kStripVectors; ++part) {
        if (convolution.bias) sums[part] += load(convolution.bias + first + at + part * kLanes);
        store(y + at + part * kLanes, squash(convolution.squash, sums[part]));
      }
    }
    if (task.targets[token] < 0) continue;
    for (int at = 0; at < width; at += kStripChannels) {
      float* strip = strip_at(task, task.targets[token], (first + at) / kStripChannels);
      for (int row = 0; row < past; ++row) {
        std::memcpy(strip + row * kStripChannels, inputs[row + 1] + at, sizeof(StripRow));
      }
    }
  }
}

// Both recurrences in one form, with the factors that normalize q and k taken out of the loops:
//     u = write * v - erase * (k @ S);  S = keep * S + outer(k, u);  y = read * (q @ S) + skip * v
struct ScanFactors {
  float keep, write, erase, read;
};

inline ScanFactors scan_factors(const Scan& scan, int head, const float* rates, const float* query, const float* key) {
  const float rate = rates[head] + scan.step_bias[head];
  float step = rate > 20 ? rate : __builtin_log1pf(__builtin_expf(rate));
  step = step < scan.min_step ? scan.min_step : step > scan.max_step ? scan.max_step : step;
  const float keep = __builtin_expf(step * scan.decay[head]);
  if (!scan.is_delta) return {keep, step, 0, 1};
  const float key_factor = 1 / __builtin_sqrtf(sum_squares(key, scan.key_dim) + 1e-6f);
  const float write = key_factor / (1 + __builtin_expf(-rates[scan.heads + head]));
  const float read = 1 / __builtin_sqrtf((sum_squares(query, scan.key_dim) + 1e-6f) * float(scan.key_dim));
  return {keep, write, write * keep * key_factor, read};
}

// vector @ strip. Rows take turns among several sums, since one would wait for each multiplication to end.
struct StripProduct {
  static constexpr int kTurns = 4 / kStripVectors;
  StripRow sums[kTurns] = {};

  KVTIDE_INLINE void add(int turn, int part, Floats scalar, Floats row) {
    sums[turn][part] = fma(scalar, row, sums[turn][part]);
  }
  KVTIDE_INLINE void finish(StripRow& result) const {
    KVTIDE_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      result[part] = sums[0][part];
      KVTIDE_UNROLL
      for (int turn = 1; turn < kTurns; ++turn) result[part] += sums[turn][part];
    }
  }

  // Calls body(row, turn) for each row of a strip.
  template <class Body>
  static KVTIDE_INLINE void over(size_t rows, const Body& body) {
    size_t row = 0;
    for (; row + kTurns <= rows; row += kTurns) {
      KVTIDE_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) body(row + turn, turn);
    }
    for (; row < rows; ++row) body(row, 0);
  }
};

inline void recall(const float* strip, const float* key, int rows, StripRow& recalled) {
  StripProduct product;
  StripProduct::over(rows, [&](size_t row, int turn) __attribute__((always_inline)) {
    KVTIDE_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      product.add(turn, part, splat(key[row]), load(strip + row * kStripChannels + part * kLanes));
    }
  });
  product.finish(recalled);
}

// One token, in one pass over the strip. `ahead` is the next token's key, if that `Recalls`: its product is taken on
// the way, in the order of `recall`. Otherwise it is a strip to prefetch.
template <bool Recalls>
KVTIDE_INLINE void advance(const float* from, float* to, const float* query, const float* key, int rows, float keep,
                           const StripRow& update, const float* ahead, StripRow& output, StripRow& recalled) {
  StripProduct outputs, recalls;
  StripProduct::over(rows, [&](size_t row, int turn) __attribute__((always_inline)) {
    const Floats own_key = splat(key[row]), own_query = splat(query[row]), next_key = splat(Recalls ? ahead[row] : 0);
    if constexpr (!Recalls) prefetch_near(ahead + row * kStripChannels);
    KVTIDE_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      const size_t at = row * kStripChannels + part * kLanes;
      const Floats state = fma(own_key, update[part], load(from + at) * keep);
      store(to + at, state);
      outputs.add(turn, part, own_query, state);
      if constexpr (Recalls) recalls.add(turn, part, next_key, state);
    }
  });
  outputs.finish(output);
  if constexpr (Recalls) recalls.finish(recalled);
}

// Takes one strip at a time through kScanTokens tokens, so that it stays in the nearest cache. After a token the strip
// is in that token's target, or else in the scratch.
__attribute__((noinline)) inline void scan_strips(const Scan& scan, const StripTask& task, float* scratch) {
  const int rows = scan.key_dim, strips_per_head = (scan.value_dim + kStripChannels - 1) / kStripChannels;
  const int head = task.first_strip / strips_per_head, key_head = head / (scan.heads / scan.key_heads);
  const size_t strip_floats = size_t(rows) * kStripChannels, keys_width = size_t(scan.key_heads) * rows;
  float* const staged = scratch + (task.end_strip - task.first_strip) * strip_floats;  // [token][query, key]
  const auto strip_after = [&](int token, int strip) {
    const int state = token < 0 ? task.source : task.targets[token];
    return state < 0 ? scratch + (strip - task.first_strip) * strip_floats : strip_at(task, state, strip);
  };
  if (task.source < 0) std::memset(scratch, 0, (staged - scratch) * sizeof(float));
  const Floats skip = splat(scan.skip ? scan.skip[head] : 0.0f);

  for (int first = 0; first < task.tokens; first += kScanTokens) {
    const int end = min(first + kScanTokens, task.tokens);
    ScanFactors factors[kScanTokens];
    for (int token = first; token < end; ++token) {
      const float *query = task.x.data + token * task.x.stride + key_head * rows, *key = query + keys_width;
      for (int at = 0; at < rows; at += kStripChannels) {
        prefetch_near(query + 2 * task.x.stride + at);
        prefetch_near(key + 2 * task.x.stride + at);
      }
      std::memcpy(staged + 2 * (token - first) * rows, query, rows * sizeof(float));
      std::memcpy(staged + (2 * (token - first) + 1) * rows, key, rows * sizeof(float));
      factors[token - first] = scan_factors(scan, head, task.rates.data + token * task.rates.stride, query, key);
    }
    for (int strip = task.first_strip; strip < task.end_strip; ++strip) {
      const int channel = strip % strips_per_head * kStripChannels, channels = scan.value_dim - channel;
      const size_t column = size_t(head) * scan.value_dim + channel;
      const float* from = strip_after(first - 1, strip);
      // The next task most likely starts with the strip that follows this one's last.
      const int next = min(strip + 1, first == 0 && task.source >= 0 ? scan.heads * strips_per_head - 1 : strip);
      StripRow recalled{}, values, update, output;
      if (scan.is_delta) recall(from, staged + rows, rows, recalled);
      for (int token = first; token < end; ++token) {
        const auto [keep, write, erase, read] = factors[token - first];
        const float *query = staged + 2 * (token - first) * rows, *key = query + rows;
        const float* v = task.x.data + token * task.x.stride + 2 * keys_width + column;
        float *y = task.y + token * task.y_stride + column, *to = strip_after(token, strip);
        prefetch_near(v + 2 * task.x.stride);
        prefetch_near(y + task.y_stride);
        KVTIDE_UNROLL
        for (int part = 0; part < kStripVectors; ++part) {
          values[part] = load_some(v + part * kLanes, channels - part * kLanes);
          update[part] = values[part] * write - recalled[part] * erase;
        }
        if (scan.is_delta && token + 1 < end) {
          advance<true>(from, to, query, key, rows, keep, update, key + 2 * rows, output, recalled);
        } else {
          const float* ahead = token + 1 < end ? to : strip_after(first - 1, next);
          advance<false>(from, to, query, key, rows, keep, update, ahead, output, recalled);
        }
        KVTIDE_UNROLL
        for (int part = 0; part < kStripVectors; ++part) {
          store_some(y + part * kLanes, fma(values[part], skip, output[part] * read), channels - part * kLanes);
        }
        from = to;
      }
    }
  }
}

inline void scan(const Scan& scan, const StripTask& task, float* scratch) {
  const FlushSubnormals flushing;
  scan_strips(scan, task, scratch);
}

}  // namespace kvtide::KVTIDE_ISA
