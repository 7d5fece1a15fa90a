// 64-bit Arm with the dot product extension. See portable.h for what each name means.
#pragma once

#include <arm_neon.h>

#define KVTIDE_LANES 4
#include "simd/types.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kTileRows = 8;  // a multiply reads its scalar from a register, so each row takes three
constexpr int kInt8Rows = 2;
constexpr int kMaxStreamedRows = 0;
constexpr int kMinShortQueries = 0;

KVTIDE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KVTIDE_INLINE Floats max(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
KVTIDE_INLINE Floats min(Floats a, Floats b) { return vminnmq_f32(a, b); }

KVTIDE_INLINE Floats load_halves(const uint16_t* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }
KVTIDE_INLINE void store_halves(uint16_t* target, Floats x) { store(target, vcvt_f16_f32(x)); }

KVTIDE_INLINE Ints load_bytes(const uint8_t* source) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(source))))));
}
KVTIDE_INLINE void store_bytes(uint8_t* target, Ints x) {
  store(target, Ints(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(vdupq_n_u32(0x0c080400))))[0]);
}

KVTIDE_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  return Bytes(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

struct Dot {
  using Weights = int8x16_t;
  using Sum = int32x4_t;
  using Scale = Floats;
  using Total = Floats;
  static constexpr bool kIsShort = false, kIsSigned = true;

  static KVTIDE_INLINE int32_t correction(int32_t, int32_t, int32_t) { return 0; }
  static KVTIDE_INLINE Sum start(int32_t) { return vdupq_n_s32(0); }
  static KVTIDE_INLINE Weights weights(Bytes stored) { return Weights(stored ^ 128); }
  static KVTIDE_INLINE void add(Sum (&sums)[2], const Weights (&weights)[2], const int8_t* inputs, int quad) {
    const int8x16_t quads = vld1q_s8(inputs + quad / 4 * 16);  // one load serves four, and no lane is copied
    KVTIDE_UNROLL
    for (int at = 0; at < 2; ++at) {
      sums[at] = quad % 4 == 0   ? vdotq_laneq_s32(sums[at], weights[at], quads, 0)
                 : quad % 4 == 1 ? vdotq_laneq_s32(sums[at], weights[at], quads, 1)
                 : quad % 4 == 2 ? vdotq_laneq_s32(sums[at], weights[at], quads, 2)
                                 : vdotq_laneq_s32(sums[at], weights[at], quads, 3);
    }
  }
  static KVTIDE_INLINE Scale scale(Ints stored) { return __builtin_convertvector(stored, Floats); }
  static KVTIDE_INLINE Floats finish(Sum sum, Scale scale) { return Floats(vcvtq_f32_s32(sum)) * scale; }
  static KVTIDE_INLINE Total widen(Sum sum, Scale scale) { return finish(sum, scale); }
};

// A scalar is 256 * high + low, in two signed bytes with a sum each.
struct WideDot {
  struct Sum {
    int32x4_t low, high;
  };
  static constexpr int kParts = 1, kRows = 5;

  static constexpr float bias(int bits) { return bits == 8 ? 128 : 0; }
  static KVTIDE_INLINE Bytes scalars(Words integers) {
    const Words split = (integers + 128) ^ 128;  // a negative low byte borrows from the high one
    return Bytes(vqtbl1q_u8(uint8x16_t(split), uint8x16_t(vdupq_n_u64(0x0d0905010c080400))));
  }
  template <int Part, int Bits, int Shift>
  static KVTIDE_INLINE int8x16_t codes(Words bytes) {
    return int8x16_t(Bits == 8 ? Bytes(bytes) ^ 128 : Bytes(bytes) >> Shift & 15);
  }
  template <int Part>
  static KVTIDE_INLINE Sum add(Sum sum, int8x16_t codes, const float* scalars) {
    const int8x8_t split = load<int8x8_t>(scalars);
    return {vdotq_lane_s32(sum.low, codes, split, 0), vdotq_lane_s32(sum.high, codes, split, 1)};
  }
  static KVTIDE_INLINE Floats finish(Sum sum) { return vcvtq_f32_s32(vaddq_s32(sum.low, vshlq_n_s32(sum.high, 8))); }
};

}  // namespace kvtide::KVTIDE_ISA
