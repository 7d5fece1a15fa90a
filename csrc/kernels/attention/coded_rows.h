// Takes keys, values and queries into the space of the quantized pool formats, and results out of it. See pages.py.
#pragma once

#include "kernels/attention/rope.h"
#include "kernels/attention/row_codes.h"
#include "kernels/panel.h"
#include "kernels/quantize.h"

namespace kvtide::KVTIDE_ISA {

// One KV head's part of the profile.
struct HeadProfile {
  const Attention& attention;
  int size;
  const float *key_means, *key_scales, *value_means, *value_scales, *query_means;

  HeadProfile(const Attention& attention, int kv_head)
      : attention(attention),
        size(attention.format.stored_dim),
        key_means(attention.profile + kv_head * kProfileRows * size),
        key_scales(key_means + size),
        value_means(key_scales + size),
        value_scales(value_means + size),
        query_means(value_scales + size) {}

  void key_centre(int anchor, float* centre) const {
    turn(key_means, attention.turns + anchor * attention.turn_stride, centre);
  }

  void turn(const float* means, const float* cosines, float* target) const {
    for (int at = attention.head_dim; at < size; ++at) target[at] = 0;
    turn_pairs(means, cosines, attention.head_dim / 2, 1, target);
  }
};

// Orthonormal, and its own inverse.
inline void rotate_channels(float* x, int size) {
  const int run = size & -size;
  const float factor = 1 / __builtin_sqrtf(float(run));
  for (int first = 0; first < size; first += kGroup) {
    Group group;
    KVTIDE_UNROLL
    for (int part = 0; part < kGroupVectors; ++part) group[part] = load(x + first + part * kLanes) * factor;
    hadamard(group);
    KVTIDE_UNROLL
    for (int part = 0; part < kGroupVectors; ++part) store(x + first + part * kLanes, group[part]);
  }
  for (int distance = kGroup; distance < run; distance *= 2) {
    for (int at = 0; at < size; at += kLanes) {
      if (at & distance) continue;
      const Floats low = load(x + at), high = load(x + at + distance);
      store(x + at, low + high);
      store(x + at + distance, low - high);
    }
  }
}

inline void pad_head(const Attention& attention, const float* head, float* target) {
  copy_floats(head, attention.head_dim, target);
  for (int at = attention.head_dim; at < attention.format.stored_dim; ++at) target[at] = 0;
}

inline void enter_row(const Attention& attention, const float* head, const float* centre, const float* scales,
                      float* x) {
  const int size = attention.format.stored_dim;
  pad_head(attention, head, x);
  for (int at = 0; at < size; at += kLanes) {
    store(x + at, (clamp_to_half(load(x + at)) - load(centre + at)) * load(scales + at));
  }
  rotate_channels(x, size);
}

inline void enter_query(const float* padded, const float* scales, int size, float* x) {
  for (int at = 0; at < size; at += kLanes) store(x + at, load(padded + at) / load(scales + at));
  rotate_channels(x, size);
}

KVTIDE_INLINE bool is_grid_in_range(uint32_t header, int bits) {
  return step_size(header & kMaxStep) <= kHalfMax / float(1 << bits);
}

// Returns whether both rows' grids are in range.
inline bool store_coded_row(const Attention& attention, int token, int kv_head, uint8_t* page, int offset,
                            const float* key, const float* value) {
  const PageSide &keys = attention.format.keys, &values = attention.format.values;
  const HeadProfile profile(attention, kv_head);
  const auto fine = [&](const PageSide& side) {
    return offset < kFineRows ? page + side.fine + offset * side.row_bytes : nullptr;
  };
  const uint32_t anchor = uint32_t(attention.positions[token]) / kAnchorTokens % kAnchors;
  alignas(kLineBytes) HeadRow x, centre, reader;
  uint8_t bytes[kMaxHeadDim];

  profile.key_centre(anchor, centre);
  enter_row(attention, key, centre, profile.key_scales, x);
  if (keys.bits == 4) {
    profile.turn(profile.query_means, attention.rotations + token * attention.rotation_stride, reader);
    enter_query(reader, profile.key_scales, profile.size, reader);
  }
  const uint32_t key_header =
      encode_row(x, profile.size, keys.bits, keys.bits == 4 ? reader : nullptr, bytes, fine(keys));
  store(page + keys.headers + offset * kHeaderBytes, key_header | anchor << kAnchorShift);
  uint8_t* target = page + keys.codes + 4 * offset;
  for (int at = 0, end = keys.row_bytes; at < end; at += 4) std::memcpy(target + at * kPageRows, bytes + at, 4);

  enter_row(attention, value, profile.value_means, profile.value_scales, x);
  const uint32_t value_header = encode_row(x, profile.size, values.bits, nullptr, bytes, fine(values));
  store(page + values.headers + offset * kHeaderBytes, value_header);
  target = page + values.codes + (offset - offset % 4) * values.row_bytes + offset % 4;
  for (int at = 0, end = values.row_bytes; at < end; ++at) target[4 * at] = bytes[at];
  return is_grid_in_range(key_header, keys.bits) && is_grid_in_range(value_header, values.bits);
}

inline void quantize_page(const Attention& attention, int kv_head, const uint16_t* halves, uint8_t* page) {
  const int size = attention.head_dim;
  alignas(kLineBytes) float keys[kMaxHeadDim * kPageRows];
  alignas(kLineBytes) HeadRow key, value;
  widen(Format::kFloat16, halves, size * kPageRows, keys);
  for (int row = 0; row < kPageRows; ++row) {
    for (int at = 0; at < size; ++at) key[at] = keys[at * kPageRows + row];
    widen(Format::kFloat16, halves + (kPageRows + row) * size, size, value);
    store_coded_row(attention, row, kv_head, page, row, key, value);
  }
}

// Floats rounded to the scalars of WideDot: their step, and the sum of the integers, each times its factor.
struct Rounding {
  float step, total;
};

// In place. `peak` bounds the numbers' size.
template <class Factors>
KVTIDE_INLINE Rounding round_scalars(float* x, int first, int end, float peak, const Factors& factors) {
  const float step = max(peak, 1e-30f) / kMaxWideScalar;
  const Floats inverse = splat(1 / step);
  Pair totals{};
  const auto round = [&](int at, Floats& total) {
    const Floats shifted = fma(load(x + at), inverse, splat(kRounder));
    total = fma(shifted - kRounder, factors(at), total);
    store(x + at, WideDot::scalars(Words(shifted)));
  };
  for (int at = first; at < end; at += kPanelWidth) round(at, totals.first), round(at + kLanes, totals.second);
  return {step, sum_across(totals.first + totals.second)[0]};
}

// A staged query is its rounded channels, then this, and a line further on the query as it was.
struct StagedQuery {
  Rounding rounding;
  const float* plain;
};

KVTIDE_INLINE float* staged_query(const Attention& attention, int token, int head) {
  return attention.staged + (size_t(token) * attention.heads + head) * attention.staged_stride;
}

inline void stage_query(const Attention& attention, int token, int head, const float* query) {
  const HeadProfile profile(attention, head / (attention.heads / attention.kv_heads));
  const int size = profile.size;
  float *staged = staged_query(attention, token, head), *plain = staged + size + kLineBytes / sizeof(float);
  pad_head(attention, query, plain);
  enter_query(plain, profile.key_scales, size, staged);
  Floats peaks{};
  for (int at = 0; at < size; at += kLanes) peaks = max(abs(load(staged + at)), peaks);
  // A sum of 256 products fits 32 bits, so a wider head's query is rounded more coarsely.
  const float peak = max_across(peaks)[0] * float((size + 255) / 256);
  const Rounding rounding = round_scalars(staged, 0, size, peak, [](int) { return splat(1.0f); });
  store(staged + size, StagedQuery{rounding, plain});
}

// Turns a weighted sum of rotated rows into a head's output, in place. `share` is how much of the mean they leave out.
inline void restore_head(const HeadProfile& profile, const float* scales, float* total, float factor, float share) {
  rotate_channels(total, profile.size);
  for (int at = 0; at < profile.size; at += kLanes) {
    store(total + at, load(total + at) * factor / load(scales + at) + load(profile.value_means + at) * share);
  }
}

}  // namespace kvtide::KVTIDE_ISA
