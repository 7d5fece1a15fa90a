// Rows of numbers as 8-bit or 4-bit codes with a header. row_codes.py is the definition, and gives the reasons.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

using HeadRow = float[kMaxHeadDim];  // padded with zeros to the stored channels

constexpr int kStepBits = 12, kAnchorShift = 20, kMaxStep = (1 << kStepBits) - 1, kStepShift = 16,
              kStepBias = 112 << 23;

KVTIDE_INLINE float step_size(int code) { return __builtin_bit_cast(float, (code << kStepShift) + kStepBias); }
KVTIDE_INLINE Floats step_sizes(Words headers) { return Floats(((headers & kMaxStep) << kStepShift) + kStepBias); }
KVTIDE_INLINE Floats zero_codes(Words headers, int bits) {
  return __builtin_convertvector(Ints(headers >> kStepBits & 255), Floats) * (bits == 8 ? 1 : 1 / 16.0f);
}

KVTIDE_INLINE int step_code(float size, int rounding) {
  return min(max(((__builtin_bit_cast(int, size) & INT32_MAX) - kStepBias + rounding) >> kStepShift, 0), kMaxStep);
}

// NaN gives 0.
KVTIDE_INLINE Floats nearest_code(Floats x, float highest) {
  return min(max(x, Floats{}), splat(highest)) + kRounder - kRounder;
}

// Of a 4-bit row: the code that x rounds to is x * scale + offset.
struct Grid {
  float scale, offset;
};

inline Grid choose_grid(const float* x, int size, float zero) {
  constexpr float kTrials[][2] = {{1, 0}, {0.96f, 0.3f}, {0.96f, -0.3f}, {0.94f, 0}};
  Grid best{1, zero};
  float least = kInfinity;
  for (const auto& [factor, shift] : kTrials) {
    const Grid grid{1 / factor, (zero - 7.5f - shift) / factor + 7.5f};
    Floats errors{};
    for (int at = 0; at < size; at += kLanes) {
      const Floats target = fma(load(x + at), splat(grid.scale), splat(grid.offset));
      const Floats miss = nearest_code(target, 15) - target;
      errors = fma(miss, miss, errors);
    }
    const float error = sum_across(errors)[0] * factor * factor;
    if (error < least) least = error, best = grid;
  }
  return best;
}

// How far along the reader to move the targets, so that the errors that it sees cancel.
inline float choose_push(const float* targets, const float* reader, int size) {
  constexpr float kRounds[] = {0, 1, 0.7f, 0.7f, 0.7f}, kReaderWeight = 40;
  Floats squares{};
  for (int at = 0; at < size; at += kLanes) squares = fma(load(reader + at), load(reader + at), squares);
  const float inverse = 1 / (sum_across(squares)[0] + 1e-30f);
  float best = 0, least = kInfinity, push = 0, along = 0;
  for (const float share : kRounds) {
    push -= share * along * inverse;
    Floats errors{}, seen{};
    for (int at = 0; at < size; at += kLanes) {
      const Floats miss =
          nearest_code(fma(load(reader + at), splat(push), load(targets + at)), 15) - load(targets + at);
      errors = fma(miss, miss, errors);
      seen = fma(miss, load(reader + at), seen);
    }
    along = sum_across(seen)[0];
    const float error = sum_across(errors)[0] + kReaderWeight * along * along * inverse;
    best = error < least ? push : best;
    least = min(error, least);
  }
  return best;
}

// `x` is in steps, and `zero` in sixteenths. Fills in the codes, mends the zero, and returns a factor on the step.
inline float fit_codes(const float* x, int size, const float* reader, float& zero, float* codes) {
  const auto [scale, offset] = choose_grid(x, size, zero / 16);
  for (int at = 0; at < size; at += kLanes) store(codes + at, fma(load(x + at), splat(scale), splat(offset)));
  const float push = reader ? choose_push(codes, reader, size) : 0;
  Floats zeros{}, squares{}, products{};
  for (int at = 0; at < size; at += kLanes) {
    const Floats target = reader ? fma(load(reader + at), splat(push), load(codes + at)) : load(codes + at);
    store(codes + at, nearest_code(target, 15));
    zeros += load(codes + at) - load(x + at) * scale;
  }
  zero = nearest_code(sum_across(zeros) * (16 / float(size)), 255)[0];
  for (int at = 0; at < size; at += kLanes) {
    squares = fma(load(x + at), load(x + at), squares);
    products = fma(load(x + at), load(codes + at) - zero / 16, products);
  }
  return min(max((sum_across(squares)[0] + 1e-6f) / max(sum_across(products)[0], 1e-6f), 0.8f), 1.2f);
}

// Overwrites `x`, and returns the header. `reader` and `fine` may be null.
inline uint32_t encode_row(float* x, int size, int bits, const float* reader, uint8_t* bytes, uint8_t* fine) {
  Floats below{}, above{};
  for (int at = 0; at < size; at += kLanes) below = max(-load(x + at), below), above = max(load(x + at), above);
  const float depth = max_across(below)[0];
  int step = step_code((depth + max_across(above)[0]) / (bits == 8 ? 254 : 15), (1 << kStepShift) - 1);
  const float inverse = float(256 >> bits) / step_size(step);
  float zero = nearest_code(splat(depth * inverse), 255)[0];
  const auto whole = [&](int at) {
    return round_to_int(nearest_code(load(x + at) * inverse + zero + (bits == 8 ? 0.0f : 8.0f), 255));
  };
  const int half = size / 2;
  if (bits == 8) {
    for (int at = 0; at < size; at += kLanes) store_bytes(bytes + at, whole(at));
  } else if (fine) {
    for (int at = 0; at < half; at += kLanes) {
      const Ints low = whole(at), high = whole(half + at);
      store_bytes(bytes + at, low >> 4 | (high & 0xf0));
      store_bytes(fine + at, (low & 15) | high << 4);
    }
  } else {
    alignas(kLineBytes) HeadRow codes;
    for (int at = 0; at < size; at += kLanes) store(x + at, load(x + at) * (inverse / 16));
    step = step_code(step_size(step) * fit_codes(x, size, reader, zero, codes), 1 << (kStepShift - 1));
    for (int at = 0; at < half; at += kLanes) {
      store_bytes(bytes + at, round_to_int(load(codes + at) + load(codes + half + at) * 16));
    }
  }
  return uint32_t(step) | uint32_t(zero) << kStepBits;
}

// What fine codes add to a row, in its steps.
inline void decode_fine(const uint8_t* fine, int width, float* target) {
  for (int at = 0; at < width; at += kLanes) {
    const Ints codes = load_bytes(fine + at);
    store(target + at, __builtin_convertvector((codes & 15) - 8, Floats) / 16);
    store(target + width + at, __builtin_convertvector((codes >> 4) - 8, Floats) / 16);
  }
}

}  // namespace kvtide::KVTIDE_ISA
