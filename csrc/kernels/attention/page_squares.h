// Unpacks a page of any format to floats, a square of 32 rows and 32 channels at a time.
// Coded rows come out with their centres, but still scaled and rotated.
#pragma once

#include "kernels/attention/coded_rows.h"

namespace kvtide::KVTIDE_ISA {

static_assert(kGroup == kPageRows);
using Square = float[kGroup][kGroup];

template <int Distance = 1>
KVTIDE_INLINE void transpose(Floats (&vectors)[kLanes]) {
  const Ints is_high = (lane_numbers() & Distance) != 0;
  KVTIDE_UNROLL
  for (int at = 0; at < kLanes; ++at) {
    if (at & Distance) continue;
    Floats &low = vectors[at], &high = vectors[at + Distance];
    const Floats crossing = exchange<Distance>(is_high ? low : high);
    low = is_high ? crossing : low;
    high = is_high ? high : crossing;
  }
  if constexpr (2 * Distance < kLanes) transpose<2 * Distance>(vectors);
}

inline void transpose(const Square& source, Square& target) {
  for (int row = 0; row < kGroup; row += kLanes) {
    for (int column = 0; column < kGroup; column += kLanes) {
      Floats vectors[kLanes];
      KVTIDE_UNROLL
      for (int at = 0; at < kLanes; ++at) vectors[at] = load(&source[row + at][column]);
      transpose(vectors);
      KVTIDE_UNROLL
      for (int at = 0; at < kLanes; ++at) store(&target[column + at][row], vectors[at]);
    }
  }
}

// Rows that were never written may come out as anything.
class PageSquares {
 public:
  PageSquares(const Attention& attention, int kv_head, const uint16_t* page, int written_rows, bool is_first_page)
      : attention_(attention), halves_(page), is_first_page_(is_first_page) {
    if (!attention.format.is_coded) return;
    const HeadProfile profile(attention, kv_head);
    enter(profile.value_means, profile.value_scales, value_centre_);
    for (int row = 0; row < written_rows; ++row) {
      if (row && anchor(row) == anchor(row - 1)) continue;
      float* centre = key_centres_[num_runs_];
      profile.key_centre(anchor(row), centre);
      enter(centre, profile.key_scales, centre);
      run_starts_[num_runs_++] = row;
    }
    run_starts_[num_runs_] = kPageRows;
  }

  // As [channel][row], from the channel `first` on.
  void read_keys(int first, Square& square) const {
    if (attention_.format.is_coded) return decode_keys(first, square);
    for (int channel = 0; channel < kGroup; ++channel) {
      const bool is_padding = first + channel >= attention_.head_dim;
      KVTIDE_UNROLL
      for (int row = 0; row < kPageRows; row += kLanes) {
        store(&square[channel][row],
              is_padding ? Floats{} : load_halves(halves_ + (first + channel) * kPageRows + row));
      }
    }
  }

  // As [row][channel].
  void read_values(int first, Square& square) const {
    if (attention_.format.is_coded) return decode_values(first, square);
    const int head_dim = attention_.head_dim;
    for (int row = 0; row < kPageRows; ++row) {
      const uint16_t* source = halves_ + (kPageRows + row) * head_dim + first;
      if (first + kGroup <= head_dim) {
        KVTIDE_UNROLL
        for (int at = 0; at < kGroup; at += kLanes) store(&square[row][at], load_halves(source + at));
      } else {
        std::memset(square[row], 0, sizeof square[row]);
        widen(Format::kFloat16, source, head_dim - first, square[row]);
      }
    }
  }

 private:
  // Where a row has a channel's code. A vector of channels never straddles the two halves of 4-bit codes.
  struct Place {
    int byte, shift;

    Place(const PageSide& side, int channel)
        : byte(channel < side.row_bytes ? channel : channel - side.row_bytes),
          shift(channel < side.row_bytes ? 0 : 4) {}
  };

  const uint8_t* bytes() const { return reinterpret_cast<const uint8_t*>(halves_); }
  uint32_t anchor(int row) const { return load<uint32_t>(bytes() + row * kHeaderBytes) >> kAnchorShift; }
  Words headers(const PageSide& side, int row) const {
    return load<Words>(bytes() + side.headers + row * kHeaderBytes);
  }

  static KVTIDE_INLINE Floats codes(Words words, int shift, int bits) {
    return __builtin_convertvector(Ints(words >> shift & ((1u << bits) - 1)), Floats);
  }

  void enter(const float* centre, const float* scales, float* target) const {
    const int size = attention_.format.stored_dim;
    for (int at = 0; at < size; at += kLanes) store(target + at, load(centre + at) * load(scales + at));
    rotate_channels(target, size);
  }

  void decode_keys(int first, Square& square) const {
    const PageSide side = attention_.format.keys;
    for (int run = 0; run < num_runs_; ++run) {
      const int start = run_starts_[run];
      // The next run overwrites what overhangs this one.
      for (int row = start & -kLanes; row < run_starts_[run + 1]; row += kLanes) {
        const Floats steps = step_sizes(headers(side, row)), zeros = zero_codes(headers(side, row), side.bits);
        for (int channel = 0; channel < kGroup; channel += 4) {
          const Place place(side, first + channel);
          const Words words = load<Words>(bytes() + side.codes + place.byte * kPageRows + 4 * row);
          KVTIDE_UNROLL
          for (int at = 0; at < 4; ++at) {
            const Floats centre = splat(key_centres_[run][first + channel + at]);
            const Floats x = fma(codes(words, place.shift + 8 * at, side.bits) - zeros, steps, centre);
            float* target = &square[channel + at][row];
            store(target, row >= start ? x : lane_numbers() + row >= start ? x : load(target));
          }
        }
      }
    }
    add_fine(side, first, [&](int row, int channel) -> float& { return square[channel][row]; });
  }

  void decode_values(int first, Square& square) const {
    const PageSide side = attention_.format.values;
    alignas(kLineBytes) float steps[kPageRows], zeros[kPageRows];
    for (int row = 0; row < kPageRows; row += kLanes) {
      store(steps + row, step_sizes(headers(side, row)));
      store(zeros + row, zero_codes(headers(side, row), side.bits));
    }
    for (int channel = 0; channel < kGroup; channel += kLanes) {
      const Place place(side, first + channel);
      const Floats centre = load(value_centre_ + first + channel);
      for (int row = 0; row < kPageRows; row += 4) {
        const Words words = load<Words>(bytes() + side.codes + row * side.row_bytes + 4 * place.byte);
        KVTIDE_UNROLL
        for (int at = 0; at < 4; ++at) {
          const Floats levels = codes(words, place.shift + 8 * at, side.bits) - zeros[row + at];
          store(&square[row + at][channel], fma(levels, splat(steps[row + at]), centre));
        }
      }
    }
    add_fine(side, first, [&](int row, int channel) -> float& { return square[row][channel]; });
  }

  template <class Number>
  void add_fine(const PageSide& side, int first, const Number& number) const {
    for (int row = 0; is_first_page_ && side.bits == 4 && row < kFineRows; ++row) {
      alignas(kLineBytes) HeadRow fine;
      decode_fine(bytes() + side.fine + row * side.row_bytes, side.row_bytes, fine);
      const float step = step_sizes(headers(side, 0))[row];
      for (int channel = 0; channel < kGroup; ++channel) number(row, channel) += fine[first + channel] * step;
    }
  }

  const Attention& attention_;
  const uint16_t* const halves_;
  const bool is_first_page_;                      // of its sequence
  int num_runs_ = 0, run_starts_[kPageRows + 1];  // of rows with one anchor
  alignas(kLineBytes) HeadRow value_centre_, key_centres_[kPageRows];
};

}  // namespace kvtide::KVTIDE_ISA
