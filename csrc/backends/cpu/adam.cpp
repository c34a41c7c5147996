// Adam's step in one pass over memory. A stretch goes through several short loops in L1: in one
// loop, the long chain through the root and the division would stall the processor.
#include "backends/cpu/convert.h"
#include "backends/cpu/kernels.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

struct Lanes {
  using Real = Floats;
  using Int = Ints;
  using Word = Words;
  static TFP8_INLINE Floats root(Floats value) { return square_root(value); }
};
using Adam = AdamMath<Lanes>;

constexpr int64_t kStretchBlocks = kTileCols / kMomentBlock;
constexpr int64_t kBlockVectors = kMomentBlock / kLanes;

template <class T>
TFP8_INLINE T* at(void* base, int64_t i) {
  return static_cast<T*>(base) + i;
}

TFP8_INLINE void store_upper_halves(void* to, Words words) {
  store(to, to_shorts(as<Ints>(words) >> 16));
}

TFP8_INLINE void store_codes(uint8_t* to, const Ints (&codes)[kBlockVectors]) {
#ifdef TFP8_AVX2
  // Packing works within each half of a register, and the permutation undoes that.
  const auto low = _mm256_packus_epi32(as<__m256i>(codes[0]), as<__m256i>(codes[1]));
  const auto high = _mm256_packus_epi32(as<__m256i>(codes[2]), as<__m256i>(codes[3]));
  store(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high),
                                        as<__m256i>(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  for (int64_t i = 0; i < kBlockVectors; ++i) {
    store(to + i * kLanes, to_bytes(codes[i] - 128) ^ (Bytes{} + INT8_MIN));  // which is signed
  }
#endif
}

template <WeightForm form>
TFP8_INLINE Floats load_weights(const AdamTensor& run, int64_t i) {
  const Floats weight = load_at<weight_dtype(form)>(run.weight, i, Whole{});
  if constexpr (form == WeightForm::Remainder) {
    return Adam::with_remainder(weight, widen(load<Shorts>(at<int16_t>(run.extra, i))));
  } else if constexpr (form == WeightForm::Master) {
    // A copy that does not round to the weight is stale: other code has written the weight.
    const auto master = load<Floats>(at<float>(run.extra, i));
    return from_half(to_half(master)) == weight ? master : weight;
  } else {
    return weight;
  }
}

template <WeightForm form>
TFP8_INLINE void store_weights(const AdamTensor& run, int64_t i, Floats weight, Words noise) {
  if constexpr (form == WeightForm::Stochastic) {
    store_upper_halves(at<int16_t>(run.weight, i), Adam::to_bfloat16(weight, noise & 0xFFFFU));
  } else if constexpr (form == WeightForm::Remainder) {
    const Words sum = Adam::to_bfloat16(weight, Words{} + 0x8000U);
    store_upper_halves(at<int16_t>(run.weight, i), sum);
    store_upper_halves(at<int16_t>(run.extra, i), (sum ^ 0x8000U) << 16);
  } else {
    store_at<weight_dtype(form)>(run.weight, i, Whole{}, weight);
    if constexpr (form == WeightForm::Master) store(at<float>(run.extra, i), weight);
  }
}

template <Moments moments>
TFP8_INLINE Adam::Pair load_moments(const AdamTensor& run, int64_t i) {
  if constexpr (moments == Moments::Fp8) {
    return {load_fp8<Format::E4M3>(at<uint8_t>(run.first, i)),
            from_half((load_bytes(at<uint8_t>(run.second, i)) * 128) & 0x7F80)};
  } else {
    constexpr Dtype kDtype = moments == Moments::Float32 ? Dtype::Float32 : Dtype::BFloat16;
    return {load_at<kDtype>(run.first, i, Whole{}), load_at<kDtype>(run.second, i, Whole{})};
  }
}

struct Waiting {
  Stretch first, second, direction, noise;

  TFP8_INLINE Adam::Pair moments(int64_t i) const {
    return {load<Floats>(first.values + i), load<Floats>(second.values + i)};
  }
};

// Arguments are copies, here and below, which no store can alias.
template <WeightForm form, Moments moments>
void advance_moments(const AdamRule rule, const AdamTensor run, int64_t blocks, Waiting& waiting) {
  for (int64_t block = 0; block < blocks; ++block) {
    Adam::Pair scales{};
    if constexpr (moments == Moments::Fp8) {
      scales = {splat(Adam::power_of(run.first_scales[block])),
                splat(Adam::power_of(run.second_scales[block]))};
    }
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kMomentBlock; lane += kLanes) {
      const int64_t i = block * kMomentBlock + lane;
      Adam::Pair old = load_moments<moments>(run, i);
      if constexpr (moments == Moments::Fp8) {
        old = {old.first * scales.first, old.second * scales.second};
      }
      const Floats grad = rule.wide_grad ? load_at<Dtype::Float32>(run.grad, i, Whole{})
                                         : load_at<weight_dtype(form)>(run.grad, i, Whole{});
      const Floats weight = rule.penalty == 0 ? Floats{} : load_weights<form>(run, i);
      const Adam::Pair next = Adam::next_moments(rule, old, grad, weight);
      store(waiting.first.values + i, next.first);
      store(waiting.second.values + i, next.second);
    }
  }
}

// Returns whether all moments are finite, or rarely false though they are.
inline bool find_directions(const AdamRule rule, uint32_t first_counter, int64_t count,
                            Waiting& waiting) {
  Floats total{};
  Words counter = as<Words>(lane_numbers()) + first_counter;
  for (int64_t i = 0; i < count; i += kLanes, counter += uint32_t{kLanes}) {
    const Adam::Pair moments = waiting.moments(i);
    store(waiting.direction.values + i, Adam::direction(rule, moments));
    store(waiting.noise.values + i, Adam::noise(counter));
    total += moments.first + moments.second;
  }
  return __builtin_isfinite(sum_lanes(total)) != 0;
}

// The largest finite magnitude in a block.
template <bool all_finite>
TFP8_INLINE float block_amax(const float* values) {
  Ints highest{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < kMomentBlock; i += kLanes) {
    const auto value = load<Floats>(values + i);
    highest = Adam::higher(
        highest, Adam::magnitude_bits(all_finite ? value : Adam::finite_magnitude(value)));
  }
  return as<float>(fold_lanes(highest, [](auto a, auto b) { return a > b ? a : b; }));
}

template <bool all_finite>
void encode_moments(const AdamTensor run, int64_t blocks, const Waiting& waiting) {
  // A loop of its own, so that the long chains of many blocks overlap.
  for (int64_t block = 0; block < blocks; ++block) {
    const float first = block_amax<all_finite>(waiting.first.values + block * kMomentBlock);
    const float second = block_amax<all_finite>(waiting.second.values + block * kMomentBlock);
    run.first_scales[block] = Adam::scale_for(first, first_moment_format());
    run.second_scales[block] = Adam::scale_for(second, second_moment_format());
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const float first_inverse = Adam::inverse_of(run.first_scales[block]);
    const float second_inverse = Adam::inverse_of(run.second_scales[block]);
    Ints first[kBlockVectors], second[kBlockVectors];
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kBlockVectors; ++vector) {
      const int64_t i = block * kMomentBlock + vector * kLanes;
      const auto noise = load<Words>(waiting.noise.values + i);
      first[vector] = Adam::first_code<all_finite>(load<Floats>(waiting.first.values + i),
                                                   first_inverse, noise);
      second[vector] = Adam::second_code<all_finite>(load<Floats>(waiting.second.values + i),
                                                     second_inverse, noise);
    }
    store_codes(at<uint8_t>(run.first, block * kMomentBlock), first);
    store_codes(at<uint8_t>(run.second, block * kMomentBlock), second);
  }
}

// Whole blocks from the start of `run`.
template <WeightForm form, Moments moments>
void step_stretch(const AdamRule rule, const AdamTensor run, int64_t blocks) {
  const int64_t count = blocks * kMomentBlock;
  Waiting waiting;
  advance_moments<form, moments>(rule, run, blocks, waiting);
  const bool all_finite = find_directions(rule, run.counter(0, 0), count, waiting);
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto noise = load<Words>(waiting.noise.values + i);
    const auto direction = load<Floats>(waiting.direction.values + i);
    store_weights<form>(run, i, Adam::next_weight(rule, load_weights<form>(run, i), direction),
                        noise);
    const auto [first, second] = waiting.moments(i);
    if constexpr (moments == Moments::BFloat16) {
      store_upper_halves(at<int16_t>(run.first, i),
                         Adam::to_bfloat16(first, Adam::first_moment_noise(noise) >> 16));
      store_upper_halves(at<int16_t>(run.second, i), Adam::to_bfloat16(second, noise >> 16));
    } else if constexpr (moments == Moments::Float32) {
      store(at<float>(run.first, i), first);
      store(at<float>(run.second, i), second);
    }
  }
  if constexpr (moments == Moments::Fp8) {
    all_finite ? encode_moments<true>(run, blocks, waiting)
               : encode_moments<false>(run, blocks, waiting);
  }
}

using StepStretch = void (*)(AdamRule, AdamTensor, int64_t);

int64_t grad_size(const AdamRule& rule) {
  return rule.wide_grad ? 4 : size_of(weight_dtype(rule.form));
}

// The tensor from one of its blocks on.
AdamTensor run_from(const AdamRule& rule, const AdamTensor& tensor, int64_t row, int64_t block) {
  const int64_t i = row * tensor.cols + block * kMomentBlock;
  const int64_t scale = rule.moments == Moments::Fp8 ? row * tensor.blocks_across() + block : 0;
  AdamTensor run = tensor;
  run.weight = at<char>(tensor.weight, i * size_of(weight_dtype(rule.form)));
  run.grad = static_cast<const char*>(tensor.grad) + i * grad_size(rule);
  run.first = at<char>(tensor.first, i * size_of(rule.moments));
  run.second = at<char>(tensor.second, i * size_of(rule.moments));
  run.first_scales += scale;
  run.second_scales += scale;
  run.extra = at<char>(tensor.extra, i * extra_size(rule.form));
  run.origin = tensor.counter(row, block * kMomentBlock) - tensor.key;
  return run;
}

// The end of a row is stepped in a copy. Zeros fill its block, and stay zero in both moments.
void step_short_block(const AdamRule& rule, const AdamTensor& run, int64_t count,
                      StepStretch step) {
  struct Written {
    void* AdamTensor::* field;
    int64_t size;
    float copy[kMomentBlock] = {};
  };
  Written written[] = {{&AdamTensor::weight, size_of(weight_dtype(rule.form))},
                       {&AdamTensor::first, size_of(rule.moments)},
                       {&AdamTensor::second, size_of(rule.moments)},
                       {&AdamTensor::extra, extra_size(rule.form)}};
  float grad[kMomentBlock] = {};
  AdamTensor copied = run;
  copied.grad = memcpy(grad, run.grad, count * grad_size(rule));
  for (Written& each : written) {
    if (each.size > 0) copied.*each.field = memcpy(each.copy, run.*each.field, count * each.size);
  }
  step(rule, copied, 1);
  for (const Written& each : written) {
    if (each.size > 0) memcpy(run.*each.field, each.copy, count * each.size);
  }
}

}  // namespace

void adam_blocks(const AdamRule& rule, const AdamTensor& tensor, int64_t begin, int64_t end) {
  StepStretch step = nullptr;
  with_adam_forms(rule,
                  [&]<WeightForm form, Moments moments>() { step = step_stretch<form, moments>; });
  const int64_t across = tensor.blocks_across();
  const int64_t whole = tensor.cols / kMomentBlock;
  while (begin < end) {
    const int64_t block = begin % across;
    const AdamTensor run = run_from(rule, tensor, begin / across, block);
    const int64_t blocks = smaller(smaller(kStretchBlocks, whole - block), end - begin);
    blocks > 0 ? step(rule, run, blocks)
               : step_short_block(rule, run, tensor.cols % kMomentBlock, step);
    begin += larger<int64_t>(blocks, 1);
  }
}

}  // namespace tfp8::cpu::TFP8_ISA
