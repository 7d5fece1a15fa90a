// Makes the sketch of a page's keys. sketches.py is the definition.
#pragma once

#include "kernels/attention/page_squares.h"

namespace kvtide::KVTIDE_ISA {

// Each channel's two bits lie where page_scores.h finds four neighbours in a word's bytes, with one shift and one mask.
constexpr int code_shift(int channel) { return 8 * (channel % 4) + 2 * (channel % kSketchGroup / 4); }

using ChannelRows = float[kPageRows];

// Undoes the rotation and the scales of a coded page, as `restore_head` does for one row.
inline void restore_channels(ChannelRows* channels, int size, const float* scales) {
  const int run = size & -size;
  for (int distance = 1; distance < run; distance *= 2) {
    for (int at = 0; at < size; ++at) {
      for (int row = 0; !(at & distance) && row < kPageRows; row += kLanes) {
        const Floats low = load(channels[at] + row), high = load(channels[at + distance] + row);
        store(channels[at] + row, low + high);
        store(channels[at + distance] + row, low - high);
      }
    }
  }
  for (int at = 0; at < size; ++at) {
    const float factor = 1 / (__builtin_sqrtf(float(run)) * scales[at]);
    for (int row = 0; row < kPageRows; row += kLanes) store(channels[at] + row, load(channels[at] + row) * factor);
  }
}

// Stores it in 16 bits, and returns what was stored. All lanes are equal.
KVTIDE_INLINE Floats keep_half(Floats x, uint8_t* target) {
  uint16_t halves[kLanes];
  store_halves(halves, clamp_to_half(x));
  store(target, halves[0]);
  return load_halves(halves);
}

inline void sketch_channel(const ChannelRows& rows, int channel, int width, uint8_t* sketch) {
  Floats sum{}, squares{};
  for (int row = 0; row < kPageRows; row += kLanes) sum += load(rows + row);
  const Floats mean = keep_half(sum_across(sum) * (1.0f / kPageRows), sketch + 2 * channel);
  for (int row = 0; row < kPageRows; row += kLanes) {
    squares = fma(load(rows + row) - mean, load(rows + row) - mean, squares);
  }
  const float deviation = __builtin_sqrtf(sum_across(squares)[0] / kPageRows);
  const Floats step = keep_half(splat(deviation), sketch + 2 * (width + channel));
  uint8_t* words = sketch + 4 * (width + channel / kSketchGroup * kPageRows);
  for (int row = 0; row < kPageRows; row += kLanes) {
    const Floats x = load(rows + row) - mean;
    const Words codes = Words(-((x >= -step) + (x >= 0.0f) + (x >= step)));
    store(words + 4 * row, load<Words>(words + 4 * row) | codes << code_shift(channel));
  }
}

inline void sketch_page(const Attention& attention, int kv_head, const uint16_t* page, uint8_t* sketch) {
  const int head_dim = attention.head_dim, width = attention.sketch_width;
  const PageSquares squares(attention, kv_head, page, kPageRows, false);
  alignas(kLineBytes) Square channels[kMaxHeadDim / kGroup], square;
  std::memset(sketch, 0, width * kSketchChannelBytes);
  for (int part = 0; part <= attention.is_latent; ++part) {
    for (int first = 0; first < head_dim; first += kGroup) {
      if (part == 0) {
        squares.read_keys(first, channels[first / kGroup]);
      } else {
        squares.read_values(first, square);
        transpose(square, channels[first / kGroup]);
      }
    }
    auto* rows = reinterpret_cast<ChannelRows*>(channels);
    if (attention.format.is_coded) {
      const HeadProfile profile(attention, kv_head);
      restore_channels(rows, profile.size, part ? profile.value_scales : profile.key_scales);
    }
    for (int at = 0; at < head_dim; ++at) sketch_channel(rows[at], part * head_dim + at, width, sketch);
  }
}

}  // namespace kvtide::KVTIDE_ISA
