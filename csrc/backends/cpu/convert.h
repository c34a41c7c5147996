// Vector conversions between FP32 and the narrower formats.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/vec.h"

namespace tfp8::cpu::TFP8_ISA {

// The code of a non-negative value in a format with these fields, rounded to nearest even. Adding a
// power of two whose last place is the format's step makes the FPU round, subnormals included.
//
// Take 5.3 in E4M3. Its binade starts at 4, where the step is 0.5, so `rounder` is 2^22. The sum is
// 2^22 + 5.5, whose bits exceed the rounder's by 11 steps. That binade is the 8th above the
// smallest normal one, and each holds 8 codes. So the code is 11 + 8 * 8 = 0x4B.
template <int mantissa_bits, int bias>
TFP8_INLINE Ints round_magnitude(Floats value) {
  constexpr int kDropped = 23 - mantissa_bits;
  constexpr int kSmallestNormal = (128 - bias) << 23;
  const Ints lowest = Ints{} + kSmallestNormal;
  Ints exponent = as<Ints>(value) & 0x7F800000;
  exponent = exponent > lowest ? exponent : lowest;
  const Words rounder = as<Words>(exponent) + (kDropped << 23);
  const Words steps = as<Words>(value + as<Floats>(rounder)) - rounder;
  return as<Ints>(steps + as<Words>((exponent - kSmallestNormal) >> kDropped));
}

// Inf becomes NaN, which then drops out of amax and is cast to the NaN byte.
TFP8_INLINE Floats inf_to_nan(Floats value) { return multiply_add(value, Floats{}, value); }

template <Format format>
TFP8_INLINE Bytes to_fp8(Floats scaled) {
  constexpr FormatFacts kFacts = facts_of(format);
  const Floats clamped = minimum(splat(kFacts.max), magnitude(scaled));
  const Ints code = round_magnitude<kFacts.mantissa_bits, kFacts.exponent_bias>(clamped);
  const Ints sign = (as<Ints>(scaled) >> 31) & -128;
  return to_bytes(clamped >= 0.0F ? code | sign : Ints{} + kNanByte);
}

// The same for two vectors of values that were finite before scaling, whose bytes alternate. Half
// the work: only the rounding is in FP32, and the rest is in 16-bit lanes.
//
// Take -5.3 in E4M3. `count_steps` adds it to 1.5 * 2^22, whose last place is 0.5. The factor 1.5
// keeps the sum in that binade for either sign, and its low 16 bits then hold -11. `top` is the
// value cut to BF16, and `above` its exponent's height over the smallest normal one: 8 binades of 8
// codes. So the code is 11 + 64 = 0x4B, and with the sign bit 0xCB.
template <Format format>
TFP8_INLINE PairBytes finite_to_fp8(Floats even, Floats odd) {
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Pairs))));
  constexpr int kMantissa = facts_of(format).mantissa_bits;
  constexpr int16_t kSmallestNormal = (128 - facts_of(format).exponent_bias) << 7;  // as BF16
  constexpr uint16_t kLargestCode = facts_of(format).max_code;
  // The sum's low bits count the format's steps from the binade's start, with the value's sign.
  const auto count_steps = [](Floats value) {
    const Ints lowest = Ints{} + (kSmallestNormal << 16);
    const Ints exponent = as<Ints>(value) & 0x7F800000;
    const auto binade = as<Floats>(exponent > lowest ? exponent : lowest);
    return as<Words>(multiply_add(binade, splat(1.5F * (1 << (23 - kMantissa))), value));
  };
  const Pairs steps = merge_pairs(count_steps(even), count_steps(odd) << 16);
  const Pairs top = merge_pairs(as<Words>(even) >> 16, as<Words>(odd));
  const Pairs above = (top & 0x7F80) - kSmallestNormal;
  const Unsigned code = as<Unsigned>(steps < 0 ? -steps : steps) +
                        as<Unsigned>((above > 0 ? above : Pairs{}) >> (7 - kMantissa));
  const Unsigned largest = Unsigned{} + kLargestCode;
  return to_bytes(as<Pairs>(code < largest ? code : largest) | ((top >> 15) & -128));
}

#if !defined(TFP8_AVX512) && !defined(TFP8_AVX2)

// An FP16's fields, moved to FP32's places, are 2^112 too small: the biases are 15 and 127.
TFP8_INLINE Floats from_half(Shorts half) {
  const Ints bits = widen(half);
  const Ints body = (bits & 0x7FFF) << 13;
  const Ints finite = as<Ints>(as<Floats>(body) * 0x1p112F);
  return as<Floats>((body >= 0x0F800000 ? body | 0x7F800000 : finite) | (bits & INT32_MIN));
}

TFP8_INLINE Shorts to_half(Floats value) {
  const Floats clamped = minimum(splat(65536.0F), magnitude(value));
  const Ints code = clamped >= 0.0F ? round_magnitude<10, 15>(clamped) : Ints{} + 0x7E00;
  return to_shorts(code | ((as<Ints>(value) >> 31) & -32768));
}

#endif

// E5M2 is the top byte of an FP16. E4M3 fits in one too, 2^8 too small. The code of 5.5 is 0x4B.
// Shifted by seven bits it is 0x2580, which as an FP16 is 5.5 / 256.
template <Format format>
TFP8_INLINE Floats load_fp8(const uint8_t* from) {
  const Shorts bytes = load_bytes(from);
  if constexpr (format == Format::E5M2) {
    return from_half(bytes * 256);
  } else {
    static_assert(format == Format::E4M3);
    // Only the NaN code carries into the top exponent bit, where it makes an FP16 NaN.
    const Shorts shifted = bytes * 128;
    const Shorts nan = ((shifted & 0x3F80) + 0x80) & 0x4000;
    return from_half((shifted & -0x4080) | nan) * 256.0F;
  }
}

// Adds just under half of the last place, or exactly half if that place is odd, so a tie goes to
// even: 0x3F808000 becomes 0x3F80, and 0x3F818000 becomes 0x3F82.
TFP8_INLINE Shorts to_bfloat16(Floats value) {
  const auto bits = as<Words>(value);
  const Ints rounded = as<Ints>(bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return to_shorts(magnitude(value) >= 0.0F ? rounded : Ints{} + 0x7FC0);
}

template <Dtype dtype>
TFP8_INLINE Floats load_as(const void* from) {
  if constexpr (dtype == Dtype::Float32) return load<Floats>(from);
  if constexpr (dtype == Dtype::Float16) return from_half(load<Shorts>(from));
  return as<Floats>(as<Words>(widen(load<Shorts>(from))) << 16);
}

template <Dtype dtype>
TFP8_INLINE void store_as(void* to, Floats value) {
  if constexpr (dtype == Dtype::Float32) {
    store(to, value);
  } else {
    store(to, dtype == Dtype::Float16 ? to_half(value) : to_bfloat16(value));
  }
}

// In place of a number of lanes: all of them, known at compile time.
struct Whole {};

// Calls `body(i, lanes)` for each vector of a row, the last of which may be cut short.
template <class Body>
TFP8_INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, count - i);
}

// The vector that starts at element `i`. Missing lanes are zero.
template <Dtype dtype>
TFP8_INLINE Floats load_at(const void* base, int64_t i, Whole /*lanes*/) {
  return load_as<dtype>(static_cast<const char*>(base) + i * size_of(dtype));
}

template <Dtype dtype>
TFP8_INLINE Floats load_at(const void* base, int64_t i, int64_t lanes) {
  char tail[sizeof(Floats)] = {};
  memcpy(tail, static_cast<const char*>(base) + i * size_of(dtype), lanes * size_of(dtype));
  return load_as<dtype>(tail);
}

template <Dtype dtype>
TFP8_INLINE void store_at(void* base, int64_t i, Whole /*lanes*/, Floats value) {
  store_as<dtype>(static_cast<char*>(base) + i * size_of(dtype), value);
}

template <Dtype dtype>
TFP8_INLINE void store_at(void* base, int64_t i, int64_t lanes, Floats value) {
  char tail[sizeof(Floats)];
  store_as<dtype>(tail, value);
  memcpy(static_cast<char*>(base) + i * size_of(dtype), tail, lanes * size_of(dtype));
}

// Calls `body.template operator()<dtype>()`.
template <class Body>
TFP8_INLINE void with_dtype(Dtype dtype, Body&& body) {
  if (dtype == Dtype::Float32) return body.template operator()<Dtype::Float32>();
  if (dtype == Dtype::BFloat16) return body.template operator()<Dtype::BFloat16>();
  body.template operator()<Dtype::Float16>();
}

// Returns `body.template operator()<format>()`.
template <class Body>
TFP8_INLINE auto with_format(Format format, Body&& body) {
  switch (format) {
    case Format::E4M3:
      return body.template operator()<Format::E4M3>();
    case Format::E5M2:
      return body.template operator()<Format::E5M2>();
  }
  __builtin_unreachable();
}

// Part of a row in FP32. It may be written from any offset, so the last vector may spill over.
struct alignas(64) Stretch {
  float values[kTileCols + kLanes];
};

// Widens elements [first, first + count) into `to`, and zeroes the rest of the last vector.
inline void read_floats(const void* base, Dtype dtype, int64_t first, int64_t count, float* to) {
  with_dtype(dtype, [&]<Dtype type>() {
    for_vectors(count, [=](int64_t i, auto lanes) {
      store(to + i, load_at<type>(base, first + i, lanes));
    });
  });
}

// Rounds `from`, which is readable in whole vectors, into elements [first, first + count).
inline void write_floats(const float* from, void* base, Dtype dtype, int64_t first, int64_t count) {
  with_dtype(dtype, [&]<Dtype type>() {
    for_vectors(count, [=](int64_t i, auto lanes) {
      store_at<type>(base, first + i, lanes, load<Floats>(from + i));
    });
  });
}

}  // namespace tfp8::cpu::TFP8_ISA
