// Adam's step in one pass over memory. New 8-bit moments wait in L1 until their scale is known.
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

template <class T>
TFP8_INLINE T* at(void* base, int64_t i) {
  return static_cast<T*>(base) + i;
}

TFP8_INLINE void store_upper_halves(void* to, Words words) {
  store(to, to_shorts(as<Ints>(words) >> 16));
}

// to_bytes is for signed values.
TFP8_INLINE void store_codes(void* to, Ints codes) {
  store(to, to_bytes(codes - 128) ^ (Bytes{} + INT8_MIN));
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
TFP8_INLINE Adam::Element with_moments(const AdamTensor& run, int64_t block, int64_t i,
                                       Floats weight) {
  if constexpr (moments == Moments::Fp8) {
    const Floats first = load_fp8<Format::E4M3>(at<uint8_t>(run.first, i));
    const Floats second = from_half((load_bytes(at<uint8_t>(run.second, i)) * 128) & 0x7F80);
    return {weight, first * Adam::power_of(run.first_scales[block]),
            second * Adam::power_of(run.second_scales[block])};
  } else {
    constexpr Dtype kDtype = moments == Moments::Float32 ? Dtype::Float32 : Dtype::BFloat16;
    return {weight, load_at<kDtype>(run.first, i, Whole{}),
            load_at<kDtype>(run.second, i, Whole{})};
  }
}

struct Waiting {
  Stretch first, second, noise;
};

void encode_moments(const AdamTensor run, int64_t blocks, const Waiting& waiting) {
  // A loop of its own, so that the long chains of many blocks overlap.
  for (int64_t block = 0; block < blocks; ++block) {
    Floats first{}, second{};
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kMomentBlock; lane += kLanes) {
      const int64_t i = block * kMomentBlock + lane;
      first = maximum(first, Adam::finite_magnitude(load<Floats>(waiting.first.values + i)));
      second = maximum(second, Adam::finite_magnitude(load<Floats>(waiting.second.values + i)));
    }
    run.first_scales[block] = Adam::scale_for(max_lanes(first), first_moment_format());
    run.second_scales[block] = Adam::scale_for(max_lanes(second), second_moment_format());
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const float first_inverse = Adam::inverse_of(run.first_scales[block]);
    const float second_inverse = Adam::inverse_of(run.second_scales[block]);
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kMomentBlock; lane += kLanes) {
      const int64_t i = block * kMomentBlock + lane;
      const auto noise = load<Words>(waiting.noise.values + i);
      store_codes(at<uint8_t>(run.first, i),
                  Adam::first_code(load<Floats>(waiting.first.values + i), first_inverse, noise));
      store_codes(
          at<uint8_t>(run.second, i),
          Adam::second_code(load<Floats>(waiting.second.values + i), second_inverse, noise));
    }
  }
}

// Whole blocks from the start of `run`. Arguments are copies, which no store can alias.
template <WeightForm form, Moments moments>
void step_stretch(const AdamRule rule, const AdamTensor run, int64_t blocks) {
  [[maybe_unused]] Waiting waiting;
  Words counter = as<Words>(lane_numbers()) + run.counter(0, 0);
  for (int64_t i = 0; i < blocks * kMomentBlock; i += kLanes, counter += uint32_t{kLanes}) {
    const Floats grad = rule.wide_grad ? load_at<Dtype::Float32>(run.grad, i, Whole{})
                                       : load_at<weight_dtype(form)>(run.grad, i, Whole{});
    const auto [weight, first, second] = Adam::advanced(
        rule, with_moments<moments>(run, i / kMomentBlock, i, load_weights<form>(run, i)), grad);
    const Words noise = Adam::noise(counter);
    store_weights<form>(run, i, weight, noise);
    if constexpr (moments == Moments::Fp8) {
      store(waiting.first.values + i, first);
      store(waiting.second.values + i, second);
      store(waiting.noise.values + i, noise);
    } else if constexpr (moments == Moments::BFloat16) {
      store_upper_halves(at<int16_t>(run.first, i),
                         Adam::to_bfloat16(first, Adam::first_moment_noise(noise) >> 16));
      store_upper_halves(at<int16_t>(run.second, i), Adam::to_bfloat16(second, noise >> 16));
    } else {
      store(at<float>(run.first, i), first);
      store(at<float>(run.second, i), second);
    }
  }
  if constexpr (moments == Moments::Fp8) encode_moments(run, blocks, waiting);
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
