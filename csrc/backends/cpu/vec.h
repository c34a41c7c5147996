// The vector layer. Kernels use the compiler's vector types and these few functions, and are
// compiled once for each instruction set, in a namespace of its own (TFP8_ISA).
#pragma once

#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "core/formats.h"

#if defined(TFP8_SIMDE)  // tests only: runs a path that the CPU lacks
#include "simde_intrinsics.h"
#elif defined(TFP8_AVX512) || defined(TFP8_AVX2)
#include <immintrin.h>
#endif

namespace tfp8::cpu::TFP8_ISA {

#if defined(TFP8_AVX512)
constexpr int64_t kLanes = 16;
#elif defined(TFP8_AVX2)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));
using PairBytes = int8_t __attribute__((vector_size(2 * kLanes)));
using Bytes16 = uint8_t __attribute__((vector_size(16)));

template <class To, class From>
TFP8_INLINE To as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
TFP8_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
TFP8_INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// Subtracting zero is exact for every value, so the compiler reduces this to a broadcast.
TFP8_INLINE Floats splat(float value) { return value - Floats{}; }

#if defined(TFP8_AVX512)

TFP8_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return as<Floats>(_mm512_fmadd_ps(as<__m512>(a), as<__m512>(b), as<__m512>(c)));
}
TFP8_INLINE Floats square_root(Floats x) { return as<Floats>(_mm512_sqrt_ps(as<__m512>(x))); }
TFP8_INLINE Floats from_half(Shorts half) { return as<Floats>(_mm512_cvtph_ps(as<__m256i>(half))); }
TFP8_INLINE Shorts to_half(Floats value) {
  return as<Shorts>(_mm512_cvtps_ph(as<__m512>(value), _MM_FROUND_TO_NEAREST_INT));
}
TFP8_INLINE Ints widen(Shorts value) { return as<Ints>(_mm512_cvtepi16_epi32(as<__m256i>(value))); }
TFP8_INLINE Shorts load_bytes(const void* from) {
  return as<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
TFP8_INLINE Shorts to_shorts(Ints value) { return __builtin_convertvector(value, Shorts); }
TFP8_INLINE Bytes to_bytes(Ints value) {
  return as<Bytes>(_mm512_cvtsepi32_epi8(as<__m512i>(value)));
}
// Each lane of `a` and `b` holds two BF16 values; both products are added to `sum`.
TFP8_INLINE Floats dot_pairs(Floats a, Floats b, Floats sum) {
  return as<Floats>(_mm512_dpbf16_ps(as<__m512>(sum), as<__m512bh>(a), as<__m512bh>(b)));
}

#elif defined(TFP8_AVX2)

TFP8_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return as<Floats>(_mm256_fmadd_ps(as<__m256>(a), as<__m256>(b), as<__m256>(c)));
}
TFP8_INLINE Floats square_root(Floats x) { return as<Floats>(_mm256_sqrt_ps(as<__m256>(x))); }
TFP8_INLINE Floats from_half(Shorts half) { return as<Floats>(_mm256_cvtph_ps(as<__m128i>(half))); }
TFP8_INLINE Shorts to_half(Floats value) {
  return as<Shorts>(_mm256_cvtps_ph(as<__m256>(value), _MM_FROUND_TO_NEAREST_INT));
}
TFP8_INLINE Ints widen(Shorts value) { return as<Ints>(_mm256_cvtepi16_epi32(as<__m128i>(value))); }
TFP8_INLINE Shorts load_bytes(const void* from) {
  return as<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
}
TFP8_INLINE Shorts to_shorts(Ints value) {
  const auto all = as<__m256i>(value);
  return as<Shorts>(_mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
TFP8_INLINE Bytes to_bytes(Ints value) {
  const auto shorts = as<__m128i>(to_shorts(value));
  return as<Bytes>(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

#else

TFP8_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
TFP8_INLINE Floats square_root(Floats x) {
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]),
                __builtin_sqrtf(x[3])};
}
TFP8_INLINE Ints widen(Shorts value) { return __builtin_convertvector(value, Ints); }
TFP8_INLINE Shorts load_bytes(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), Shorts);
}
TFP8_INLINE Shorts to_shorts(Ints value) { return __builtin_convertvector(value, Shorts); }
TFP8_INLINE Bytes to_bytes(Ints value) { return __builtin_convertvector(value, Bytes); }

#endif

// Both return `b` if either is NaN, as the x86 instructions do.
TFP8_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
TFP8_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
TFP8_INLINE Floats magnitude(Floats value) { return as<Floats>(as<Ints>(value) & 0x7FFFFFFF); }

// 0, 1, 2 and so on.
TFP8_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// The low (which = 0) or high half of a vector.
template <class Half, int which, class V>
TFP8_INLINE Half half_of(V value) {
  static_assert(2 * sizeof(Half) == sizeof(V));
  return load<Half>(reinterpret_cast<const char*>(&value) + which * sizeof(Half));
}

// Combines a vector's lanes, halving it while it is wider than four.
template <class V, class Combine>
TFP8_INLINE auto fold_lanes(V value, Combine combine) {
  using Lane = std::remove_reference_t<decltype(value[0])>;
  // GCC drops the attribute from an alias of a dependent type, but not from a typedef.
  typedef Lane Four __attribute__((vector_size(16)));   // NOLINT(modernize-use-using)
  typedef Lane Eight __attribute__((vector_size(32)));  // NOLINT(modernize-use-using)
  if constexpr (sizeof(V) == sizeof(Four)) {
    return combine(combine(value[0], value[2]), combine(value[1], value[3]));
  } else if constexpr (sizeof(V) == sizeof(Eight)) {
    return fold_lanes(combine(half_of<Four, 0>(value), half_of<Four, 1>(value)), combine);
  } else {
    return fold_lanes(combine(half_of<Eight, 0>(value), half_of<Eight, 1>(value)), combine);
  }
}

TFP8_INLINE float sum_lanes(Floats value) {
  return fold_lanes(value, [](auto a, auto b) { return a + b; });
}

TFP8_INLINE float max_lanes(Floats value) {
  return fold_lanes(value, [](auto a, auto b) { return a > b ? a : b; });
}

// Even lanes from `even`, and odd lanes from `odd`.
TFP8_INLINE Pairs merge_pairs(Words even, Words odd) {
#ifdef TFP8_AVX2
  return as<Pairs>(_mm256_blend_epi16(as<__m256i>(even), as<__m256i>(odd), 0xAA));
#else
  return as<Pairs>((even & 0xFFFFU) | (odd & 0xFFFF0000U));
#endif
}

// Each lane must hold a signed byte.
TFP8_INLINE PairBytes to_bytes(Pairs value) {
#ifdef TFP8_AVX2
  const auto all = as<__m256i>(value);
  return as<PairBytes>(
      _mm_packs_epi16(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
  return __builtin_convertvector(value, PairBytes);
#endif
}

// The even lanes, then the odd ones.
template <int... lane>
TFP8_INLINE PairBytes unzip(PairBytes value, std::integer_sequence<int, lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(value, value, (2 * lane)..., (2 * lane + 1)...);
#else
  return __builtin_shuffle(value, PairBytes{(2 * lane)..., (2 * lane + 1)...});
#endif
}

// The low (half = 0) or high bytes of `a` and `b`, alternating.
template <int half>
TFP8_INLINE Bytes16 interleave(Bytes16 a, Bytes16 b) {
  constexpr int h = 8 * half;
#define TFP8_ORDER                                                                             \
  h, h + 16, h + 1, h + 17, h + 2, h + 18, h + 3, h + 19, h + 4, h + 20, h + 5, h + 21, h + 6, \
      h + 22, h + 7, h + 23
#ifdef __clang__
  return __builtin_shufflevector(a, b, TFP8_ORDER);
#else
  return __builtin_shuffle(a, b, Bytes16{TFP8_ORDER});
#endif
#undef TFP8_ORDER
}

// Four perfect shuffles of the rows transpose a 16 x 16 block of bytes.
TFP8_INLINE void transpose16(const uint8_t* from, int64_t from_stride, uint8_t* to,
                             int64_t to_stride) {
  Bytes16 rows[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) rows[i] = load<Bytes16>(from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Bytes16 next[16];
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + 8]);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) store(to + i * to_stride, rows[i]);
}

// What core/activation.h needs.
struct Math {
  static TFP8_INLINE Floats reciprocal(Floats x) { return 1.0F / x; }

  // 2^n times a Taylor polynomial of the remainder. The clamp keeps 2^n normal, and keeps NaN.
  static TFP8_INLINE Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23F;
    x = minimum(splat(87.0F), maximum(splat(-87.0F), x));
    const Floats shifted = multiply_add(x, splat(1.44269504F), splat(kRounder));
    const Floats n = shifted - kRounder;
    const Floats r =
        multiply_add(n, splat(2.12194440e-4F), multiply_add(n, splat(-0.693359375F), x));
    Floats series = splat(1.0F / 720);
    for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
      series = multiply_add(series, r, splat(term));
    }
    return series * as<Floats>((as<Words>(shifted) + 127U) << 23);
  }
};

}  // namespace tfp8::cpu::TFP8_ISA
