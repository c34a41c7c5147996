// Adam's step, and the formats of its state (docs/memory.md). The arithmetic is written once, for
// one element or for a vector. It has no fused multiply-add, so every backend gets the same bits.
#pragma once

#include <cstring>

#include "core/formats.h"

namespace tfp8 {

enum class Moments : int { Fp8, BFloat16, Float32 };

// How a weight keeps the updates that are smaller than its last place.
enum class WeightForm : int {
  Float32,
  Stochastic,  // BF16, rounded at random
  Remainder,   // BF16, and the rest of an FP32's bits in an int16
  Master,      // FP16, and an FP32 copy
};

TFP8_INLINE constexpr Dtype weight_dtype(WeightForm form) {
  if (form == WeightForm::Float32) return Dtype::Float32;
  return form == WeightForm::Master ? Dtype::Float16 : Dtype::BFloat16;
}

// Bytes for each element.
TFP8_INLINE constexpr int64_t size_of(Moments moments) {
  if (moments == Moments::Fp8) return 1;
  return moments == Moments::BFloat16 ? 2 : 4;
}
TFP8_INLINE constexpr int64_t extra_size(WeightForm form) {
  if (form == WeightForm::Master) return 4;
  return form == WeightForm::Remainder ? 2 : 0;
}

// So many neighbours in a row share a scale: a power of two, stored as an FP32's exponent field.
constexpr int64_t kMomentBlock = 32;
// No code then stands for a subnormal, which some processors flush and others are slow on.
constexpr int kLeastMomentScale = 32;

// Both 8-bit formats have three bits of mantissa.
constexpr int kDroppedMomentBits = 20;
struct MomentFormat {
  int exponent_bias;
  uint32_t max_bits;  // of the largest finite value, as an FP32
  int non_finite_code;
};
// E4M3.
TFP8_INLINE constexpr MomentFormat first_moment_format() { return {7, 0x43E00000, kNanByte}; }
// Unsigned E5M3, which is bits 14 to 7 of an FP16. It has twice the range, as a square needs.
TFP8_INLINE constexpr MomentFormat second_moment_format() { return {15, 0x47700000, 0xF8}; }

struct AdamRule {
  Moments moments;
  WeightForm form;
  bool wide_grad;  // the gradient is FP32; otherwise it has the weight's dtype
  float grad_sign;
  float penalty;                         // Adam's weight decay, which joins the gradient
  float keep;                            // AdamW's: 1 - lr * weight_decay
  float first_rate, second_rate, beta2;  // a rate is 1 - beta
  float root_correction, eps, step_size;
};

// One rank's part of a parameter. All is contiguous, and not empty.
struct AdamTensor {
  void* weight;
  const void* grad;
  void *first, *second;
  uint8_t *first_scales, *second_scales;  // [rows, blocks_across()], for Moments::Fp8
  void* extra;                            // the remainder or the master copy
  int64_t rows, cols;
  // An element's random bits come from `key` plus its index in the whole parameter, which is
  // origin + row * row_stride + col. The sum may wrap.
  uint32_t key, origin, row_stride;

  TFP8_INLINE int64_t blocks_across() const { return ceil_div(cols, kMomentBlock); }
  TFP8_INLINE uint32_t counter(int64_t row, int64_t col) const {
    return key + origin + static_cast<uint32_t>(row) * row_stride + static_cast<uint32_t>(col);
  }
};

// SplitMix64's mixing. The key is what makes one step's rounding independent of the next.
TFP8_INLINE constexpr uint32_t rounding_key(uint64_t seed, uint64_t step, uint64_t parameter) {
  uint64_t state = 0;
  const uint64_t parts[] = {seed, step, parameter};
  for (const uint64_t part : parts) {
    state += part + 0x9E3779B97F4A7C15U;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9U;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBU;
    state ^= state >> 31;
  }
  return static_cast<uint32_t>(state);
}

// Odd, so that each product below permutes the words.
constexpr uint32_t kNoiseFactors[] = {0x9E3779B1U, 0x85EBCA6BU, 0xC2B2AE35U};

// `Lanes` names the types Real, Int and Word, and has a correctly rounded `root`.
template <class Lanes>
struct AdamMath {
  using Real = typename Lanes::Real;
  using Int = typename Lanes::Int;
  using Word = typename Lanes::Word;

  struct Pair {
    Real first, second;
  };

  template <class To, class From>
  static TFP8_INLINE To bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }

  // Both follow the order of torch.optim.AdamW. `weight` is read only for a penalty.
  static TFP8_INLINE Pair next_moments(const AdamRule& rule, Pair old, Real grad, Real weight) {
    grad = grad * rule.grad_sign;
    if (rule.penalty != 0) grad = grad + weight * rule.penalty;
    return {old.first + (grad - old.first) * rule.first_rate,
            old.second * rule.beta2 + grad * rule.second_rate * grad};
  }
  // From the moments before they are rounded.
  static TFP8_INLINE Real direction(const AdamRule& rule, Pair moments) {
    return moments.first / (Lanes::root(moments.second) * rule.root_correction + rule.eps);
  }
  static TFP8_INLINE Real next_weight(const AdamRule& rule, Real weight, Real direction) {
    return weight * rule.keep - direction * rule.step_size;
  }

  // A permutation of the counter, so over the keys each element's bits are exactly uniform. The
  // weight takes the low bits and the second moment the high ones.
  static TFP8_INLINE Word noise(Word counter) {
    constexpr uint32_t kFirst = kNoiseFactors[0];
    constexpr uint32_t kSecond = kNoiseFactors[1];
    Word mixed = counter * kFirst;
    mixed = (mixed ^ (mixed >> 15)) * kSecond;
    return mixed ^ (mixed >> 16);
  }
  static TFP8_INLINE Word first_moment_noise(Word noise) {
    constexpr uint32_t kThird = kNoiseFactors[2];
    return noise * kThird;
  }

  static TFP8_INLINE Int magnitude_bits(Real value) { return bits<Int>(value) & 0x7FFFFFFF; }
  static TFP8_INLINE auto is_finite(Real value) { return magnitude_bits(value) < 0x7F800000; }
  static TFP8_INLINE Real finite_magnitude(Real value) {
    return bits<Real>(is_finite(value) ? magnitude_bits(value) : Int{});
  }

  // The upper half of the result is the BF16: `value` with `offset` added to the bits that go.
  static TFP8_INLINE Word to_bfloat16(Real value, Word offset) {
    return magnitude_bits(value) > 0x7F800000 ? Word{} + 0x7FC00000U : bits<Word>(value) + offset;
  }

  // The remainder is signed, since the BF16 is the nearest. Other code may since have zeroed that.
  static TFP8_INLINE Real with_remainder(Real weight, Int remainder) {
    const Word joined = bits<Word>(weight) + bits<Word>(remainder);
    return ((magnitude_bits(weight) == 0) & (remainder < 0)) ? weight : bits<Real>(joined);
  }

  // The least scale under which `amax` fits the format.
  static TFP8_INLINE int scale_for(float amax, MomentFormat format) {
    const uint32_t headroom = 0x3F800000U + 0x7FFFFFU - format.max_bits;
    const int scale = static_cast<int32_t>(bits<uint32_t>(amax) + headroom) >> 23;
    return scale < kLeastMomentScale ? kLeastMomentScale : scale;
  }
  static TFP8_INLINE float power_of(uint32_t scale) { return bits<float>(scale << 23); }
  static TFP8_INLINE float inverse_of(uint32_t scale) { return power_of(254 - scale); }

  static TFP8_INLINE Int higher(Int a, Int b) { return a > b ? a : b; }

  // Rounds up with the probability of the fraction. A subnormal of the format is first moved into
  // the binade below the normal ones, where its code is the FP32's top bits too.
  static TFP8_INLINE Int magnitude_code(Real magnitude, float inverse, Word noise,
                                        MomentFormat format) {
    const int below_normals = 127 - format.exponent_bias;
    const Real scaled = magnitude * inverse;
    const Real moved = scaled * 0.5F + power_of(below_normals);
    const Word sum = bits<Word>(higher(bits<Int>(moved), bits<Int>(scaled))) +
                     (noise >> (32 - kDroppedMomentBits));
    return bits<Int>(sum >> kDroppedMomentBits) - (below_normals << 3);
  }

  // `all_finite` is the caller's promise, which saves the test.
  template <bool all_finite = false>
  static TFP8_INLINE Int first_code(Real value, float inverse, Word noise) {
    constexpr MomentFormat kFormat = first_moment_format();
    const Real magnitude = bits<Real>(magnitude_bits(value));
    const Int code = magnitude_code(magnitude, inverse, first_moment_noise(noise), kFormat) |
                     bits<Int>((bits<Word>(value) >> 24) & 0x80U);
    if constexpr (all_finite) return code;
    return is_finite(value) ? code : Int{} + kFormat.non_finite_code;
  }

  // A positive value never becomes zero, which would leave only `eps` to divide by.
  template <bool all_finite = false>
  static TFP8_INLINE Int second_code(Real value, float inverse, Word noise) {
    constexpr MomentFormat kFormat = second_moment_format();
    const Int magnitude = magnitude_bits(value);
    const Int one = Int{} + 1;
    const Int code = higher(magnitude_code(bits<Real>(magnitude), inverse, noise, kFormat),
                            magnitude < one ? magnitude : one);
    if constexpr (all_finite) return code;
    return is_finite(value) ? code : Int{} + kFormat.non_finite_code;
  }
};

// Calls `body.template operator()<form, moments>()`. Each file's `Body` is a type of its own.
template <class Body>
void with_adam_forms(const AdamRule& rule, const Body& body) {
  const auto with_moments = [&]<WeightForm form>() {
    switch (rule.moments) {
      case Moments::Fp8:
        return body.template operator()<form, Moments::Fp8>();
      case Moments::BFloat16:
        return body.template operator()<form, Moments::BFloat16>();
      case Moments::Float32:
        return body.template operator()<form, Moments::Float32>();
    }
  };
  switch (rule.form) {
    case WeightForm::Float32:
      return with_moments.template operator()<WeightForm::Float32>();
    case WeightForm::Stochastic:
      return with_moments.template operator()<WeightForm::Stochastic>();
    case WeightForm::Remainder:
      return with_moments.template operator()<WeightForm::Remainder>();
    case WeightForm::Master:
      return with_moments.template operator()<WeightForm::Master>();
  }
}

}  // namespace tfp8
