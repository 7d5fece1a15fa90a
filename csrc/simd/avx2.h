// AVX2 with FMA and F16C. See portable.h for what each name means.
#pragma once

#include <immintrin.h>

#define KVTIDE_LANES 8
#include "simd/types.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kTileRows = 6;
constexpr int kInt8Rows = 4;
constexpr int kMaxStreamedRows = 4;
constexpr int kMinShortQueries = 24;

KVTIDE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KVTIDE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
KVTIDE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

KVTIDE_INLINE Floats load_halves(const uint16_t* source) { return _mm256_cvtph_ps(load<__m128i_u>(source)); }
KVTIDE_INLINE void store_halves(uint16_t* target, Floats x) { store(target, _mm256_cvtps_ph(x, 0)); }

KVTIDE_INLINE Ints load_bytes(const uint8_t* source) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))); }
KVTIDE_INLINE void store_bytes(uint8_t* target, Ints x) {
  const Ints quads = Ints(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400)));
  store(target, quads[0]);
  store(target + 4, quads[4]);
}

KVTIDE_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i_u>(table)), __m256i(indices)));
}

// The same choice of bytes within each 16.
KVTIDE_INLINE Bytes shuffle_bytes(Bytes x, const uint8_t (&choice)[16]) {
  return Bytes(_mm256_shuffle_epi8(__m256i(x), _mm256_broadcastsi128_si256(load<__m128i_u>(choice))));
}

KVTIDE_INLINE Ints multiply_byte_pairs(Bytes a, Ints b) { return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
KVTIDE_INLINE Ints multiply_short_pairs(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

}  // namespace kvtide::KVTIDE_ISA

#include "simd/pair_dot.h"
#include "simd/short_dot.h"
