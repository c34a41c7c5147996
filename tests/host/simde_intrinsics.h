// The intrinsics that csrc/cpu/vec.h uses for AVX-512, on a CPU without them.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>

#include <cstring>

// Older releases of SIMDe lack these. Each is one conversion for every lane.
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi16_epi32
#define _mm512_cvtph_ps(value) convert_lanes<simde__m512, float, _Float16>(value)
#define _mm512_cvtps_ph(value, rounding) convert_lanes<simde__m256i, _Float16, float>(value)
#define _mm512_cvtepi16_epi32(value) convert_lanes<simde__m512i, int32_t, int16_t>(value)
#define __m512bh simde__m512bh

template <class Result, class To, class From, class Argument>
Result convert_lanes(Argument argument) {
  From from[16];
  To to[16];
  memcpy(from, &argument, sizeof from);
  for (int lane = 0; lane < 16; ++lane) to[lane] = static_cast<To>(from[lane]);
  Result result;
  memcpy(&result, to, sizeof result);
  return result;
}
