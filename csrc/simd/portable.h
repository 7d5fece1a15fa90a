// Any processor. This header also documents what each of the others provides.
#pragma once

#define KVTIDE_LANES 4
#include "simd/types.h"

namespace kvtide::KVTIDE_ISA {

// Rows of a float tile: two accumulators each, and four registers to spare for the operands.
constexpr int kTileRows = 6;
// Rows that an int8 product takes together. One alone has too few independent sums to keep the multipliers busy.
constexpr int kInt8Rows = 2;
// Quantized products of up to this many rows read several panels side by side. It is 0 where no gain was measured.
constexpr int kMaxStreamedRows = 0;
// From this many query heads on, attention gains by turning keys into 16-bit integers for `add_short_pairs`. It is 0
// where those products are no faster than floats.
constexpr int kMinShortQueries = 0;

KVTIDE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
KVTIDE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
KVTIDE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

KVTIDE_INLINE Floats load_halves(const uint16_t* source) {
  const Ints bits = {source[0], source[1], source[2], source[3]};
  const Ints magnitude = bits & 0x7fff;
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));
  return Floats(Words(magnitude < 0x400 ? Ints(subnormal) : normal) | Words(bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even. The values must be within float16's range.
KVTIDE_INLINE void store_halves(uint16_t* target, Floats x) {
  const Ints magnitude = Ints(x) & 0x7fffffff;
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - Ints(splat(0.5f));
  const Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Ints bits = (magnitude < (113 << 23) ? subnormal : normal) | (Ints(x) >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = uint16_t(bits[lane]);
}

KVTIDE_INLINE Ints load_bytes(const uint8_t* source) { return Ints{source[0], source[1], source[2], source[3]}; }

// Keeps each lane's low byte.
KVTIDE_INLINE void store_bytes(uint8_t* target, Ints x) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = uint8_t(x[lane]);
}

KVTIDE_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  Bytes found;
  for (int at = 0; at < 4 * kLanes; ++at) found[at] = table[indices[at]];
  return found;
}

// One group's integer dot products, a column a lane. Weights are stored with 128 added.
struct Dot {
  struct Weights {
    Floats quad[4];  // the sums stay below 2^24, so floats hold them exactly
  };
  using Sum = Floats;
  using Scale = Floats;
  using Total = Floats;
  static constexpr bool kIsShort = false;  // whether a lane has two sums of 16 bits
  static constexpr bool kIsSigned = true;  // whether `weights` takes the 128 off. If not, `start` can cancel any centre

  // What `start` needs to cancel the weights' centre, given the sum of each half of the group's inputs.
  static KVTIDE_INLINE int32_t correction(int32_t, int32_t, int32_t) { return 0; }
  static KVTIDE_INLINE Sum start(int32_t) { return Sum{}; }
  static KVTIDE_INLINE Weights weights(Bytes stored) {
    Weights weights;
    for (int at = 0; at < 4; ++at) {
      weights.quad[at] = __builtin_convertvector((Ints(stored) >> 8 * at & 255) - 128, Floats);
    }
    return weights;
  }
  // Adds each lane's four weights, in both of a panel's vectors, times the same quad of a group's inputs.
  static KVTIDE_INLINE void add(Sum (&sums)[2], const Weights (&weights)[2], const int8_t* inputs, int quad) {
    for (int at = 0; at < 4; ++at) {
      sums[0] += weights[0].quad[at] * float(inputs[4 * quad + at]);
      sums[1] += weights[1].quad[at] * float(inputs[4 * quad + at]);
    }
  }
  static KVTIDE_INLINE Scale scale(Ints stored) { return __builtin_convertvector(stored, Floats); }
  static KVTIDE_INLINE Floats finish(Sum sum, Scale scale) { return sum * scale; }
  // As `finish`, in whatever type is cheapest to add up.
  static KVTIDE_INLINE Total widen(Sum sum, Scale scale) { return finish(sum, scale); }
};

// Dot products of unsigned codes, four to a lane, with integers of at most kMaxWideScalar that all lanes share.
struct WideDot {
  using Sum = Floats;
  static constexpr int kParts = 4;         // a word's four products are added in this many steps
  static constexpr int kRows = kTileRows;  // of two sums each, that the registers hold

  // What `codes` subtracts.
  static constexpr float bias(int bits) { return float(1 << (bits - 1)); }
  // From each lane's low 16 bits, what `add` reads: it takes as much room as the integers did, and each four of them
  // stay in their place.
  static KVTIDE_INLINE Floats scalars(Words integers) {
    return __builtin_convertvector(Ints(integers << 16) >> 16, Floats);
  }
  // The codes are `Bits` bits of each byte, from bit `Shift` up.
  template <int Part, int Bits, int Shift>
  static KVTIDE_INLINE Floats codes(Words bytes) {
    return __builtin_convertvector(Ints(bytes >> (8 * Part + Shift) & ((1 << Bits) - 1)), Floats) - bias(Bits);
  }
  template <int Part>
  static KVTIDE_INLINE Sum add(Sum sum, Floats codes, const float* scalars) {
    return sum + codes * scalars[Part];
  }
  static KVTIDE_INLINE Floats finish(Sum sum) { return sum; }
};

}  // namespace kvtide::KVTIDE_ISA
