// AVX-512 F, BW, DQ and VL, with or without VNNI. See portable.h for what each name means.
#pragma once

#ifndef KVTIDE_EMULATED  // the tests supply the intrinsics on hosts without them
#include <immintrin.h>
#endif

#define KVTIDE_LANES 16
#include "simd/types.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kTileRows = 12;
constexpr int kInt8Rows = 2;
constexpr int kMaxStreamedRows = 0;

KVTIDE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVTIDE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
KVTIDE_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

KVTIDE_INLINE Floats load_halves(const uint16_t* source) { return _mm512_cvtph_ps(load<__m256i_u>(source)); }
KVTIDE_INLINE void store_halves(uint16_t* target, Floats x) { store(target, _mm512_cvtps_ph(x, 0)); }

KVTIDE_INLINE Ints load_bytes(const uint8_t* source) { return Ints(_mm512_cvtepu8_epi32(load<__m128i_u>(source))); }
KVTIDE_INLINE void store_bytes(uint8_t* target, Ints x) { store(target, _mm512_cvtepi32_epi8(__m512i(x))); }

KVTIDE_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i_u>(table)), __m512i(indices)));
}

KVTIDE_INLINE Bytes shuffle_bytes(Bytes x, const uint8_t (&choice)[16]) {
  return Bytes(_mm512_shuffle_epi8(__m512i(x), _mm512_broadcast_i32x4(load<__m128i_u>(choice))));
}

#if defined(__AVX512VNNI__) || defined(KVTIDE_EMULATED_VNNI)

constexpr int kMinShortQueries = 24;

KVTIDE_INLINE Ints add_short_pairs(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

struct Dot {
  using Weights = Bytes;
  using Sum = Ints;
  using Scale = Floats;
  using Total = Floats;
  static constexpr bool kIsShort = false, kIsSigned = false;

  static KVTIDE_INLINE int32_t correction(int32_t first, int32_t second, int32_t centre) {
    return -centre * (first + second);
  }
  static KVTIDE_INLINE Sum start(int32_t correction) { return splat(correction); }
  static KVTIDE_INLINE Weights weights(Bytes stored) { return stored; }
  static KVTIDE_INLINE void add(Sum (&sums)[2], const Weights (&weights)[2], const int8_t* inputs, int quad) {
    const __m512i four = __m512i(splat(load<int32_t>(inputs + 4 * quad)));
    sums[0] = Sum(_mm512_dpbusd_epi32(__m512i(sums[0]), __m512i(weights[0]), four));
    sums[1] = Sum(_mm512_dpbusd_epi32(__m512i(sums[1]), __m512i(weights[1]), four));
  }
  static KVTIDE_INLINE Scale scale(Ints stored) { return __builtin_convertvector(stored, Floats); }
  static KVTIDE_INLINE Floats finish(Sum sum, Scale scale) { return __builtin_convertvector(sum, Floats) * scale; }
  static KVTIDE_INLINE Total widen(Sum sum, Scale scale) { return finish(sum, scale); }
};

#else

constexpr int kMinShortQueries = 0;  // a multiplication and an addition share the two ports of an FMA

KVTIDE_INLINE Ints multiply_byte_pairs(Bytes a, Ints b) { return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
KVTIDE_INLINE Ints multiply_short_pairs(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

#endif

}  // namespace kvtide::KVTIDE_ISA

#if !defined(__AVX512VNNI__) && !defined(KVTIDE_EMULATED_VNNI)
#include "simd/pair_dot.h"
#endif
#include "simd/short_dot.h"
