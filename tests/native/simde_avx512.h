// AVX-512 on top of AVX2: SIMDe, and the four conversions that Debian's release of it lacks.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/shuffle.h>

inline __m512 emulated_cvtph_ps(__m256i halves) {
  __m512 floats;
  for (int lane = 0; lane < 16; ++lane) floats[lane] = _cvtsh_ss(__v16hu(halves)[lane]);
  return floats;
}

inline __m256i emulated_cvtps_ph(__m512 floats, int) {
  __v16hu halves;
  for (int lane = 0; lane < 16; ++lane) halves[lane] = _cvtss_sh(floats[lane], 0);
  return __m256i(halves);
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph emulated_cvtps_ph
#define _mm512_cvtepu8_epi32(bytes) __builtin_convertvector(__v16qu(bytes), __v16si)
#define _mm512_cvtepi32_epi8(ints) __builtin_convertvector(__v16si(ints), __v16qu)

// Its alias for the first takes the wrong arguments. And inlined into every tile, these take minutes to compile.
__attribute__((noinline)) inline __m512i emulated_madd_epi16(__m512i a, __m512i b) {
  return simde_mm512_madd_epi16(a, b);
}

__attribute__((noinline)) inline __m512i emulated_maddubs_epi16(__m512i a, __m512i b) {
  return simde_mm512_maddubs_epi16(a, b);
}

__attribute__((noinline)) inline __m512i emulated_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sum, a, b);
}

#undef _mm512_maddubs_epi16
#undef _mm512_dpbusd_epi32
#define _mm512_maddubs_epi16 emulated_maddubs_epi16
#define _mm512_dpbusd_epi32 emulated_dpbusd_epi32
#undef _mm512_madd_epi16
#undef _mm512_dpwssd_epi32
#define _mm512_madd_epi16 emulated_madd_epi16
#define _mm512_dpwssd_epi32(sum, a, b) __m512i(__v16su(sum) + __v16su(emulated_madd_epi16(a, b)))
