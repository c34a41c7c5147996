// The intrinsics that csrc/backends/cpu/vec.h uses for AVX-512, on a CPU without them.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/sqrt.h>

#include <cmath>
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

// As the hardware does it: the odd pair first, and subnormals as zero, which SIMDe keeps.
#undef _mm512_dpbf16_ps
inline simde__m512 _mm512_dpbf16_ps(simde__m512 sum, simde__m512bh left, simde__m512bh right) {
  const auto flush = [](float value) { return std::fabs(value) < 0x1p-126F ? 0 * value : value; };
  const auto widen = [&](uint32_t bits) { return flush(__builtin_bit_cast(float, bits << 16)); };
  float sums[16];
  uint16_t a[32];
  uint16_t b[32];
  memcpy(sums, &sum, sizeof sums);
  memcpy(a, &left, sizeof a);
  memcpy(b, &right, sizeof b);
  for (int i = 31; i >= 0; --i) {
    sums[i / 2] = flush(std::fma(widen(a[i]), widen(b[i]), flush(sums[i / 2])));
  }
  memcpy(&sum, sums, sizeof sums);
  return sum;
}
