// WideDot (see portable.h) for x86: the even bytes, then the odd ones, are masked out as 16-bit numbers.
#pragma once

namespace kvtide::KVTIDE_ISA {

struct WideDot {
  using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
  using Sum = Ints;
  static constexpr int kParts = 2, kRows = kTileRows;

  static constexpr float bias(int) { return 0; }
  static KVTIDE_INLINE Bytes scalars(Words integers) {
    static constexpr uint8_t kEvenThenOdd[16] = {0, 1, 8, 9, 4, 5, 12, 13};
    return shuffle_bytes(Bytes(integers), kEvenThenOdd);
  }
  template <int Part, int Bits, int Shift>
  static KVTIDE_INLINE Ints codes(Words bytes) {
    const Shorts shifted = Shorts(bytes) >> (8 * Part + Shift);
    if constexpr (8 * Part + Shift + Bits == 16) return opaque(Ints(shifted));
    static constexpr Shorts kMask = Shorts{} + uint16_t((1 << Bits) - 1);
    // A full tile has no register left for it. Four-bit codes use theirs too often to read it each time.
    return opaque(Ints(shifted & (Bits == 8 ? *unknown(&kMask) : kMask)));
  }
  template <int Part>
  static KVTIDE_INLINE Sum add(Sum sum, Ints codes, const float* scalars) {
    return add_short_pairs(sum, codes, splat(load<int32_t>(scalars + Part)));
  }
  static KVTIDE_INLINE Floats finish(Sum sum) { return __builtin_convertvector(sum, Floats); }
};

}  // namespace kvtide::KVTIDE_ISA
