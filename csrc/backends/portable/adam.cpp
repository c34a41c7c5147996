// core/adam.h again, in ATen. A 32-bit word is held in an int64, where nothing overflows.
#include "backends/portable/portable.h"

namespace tfp8::portable {
namespace {

// The temporaries take about a hundred bytes for each.
constexpr int64_t kElementsAtOnce = int64_t{1} << 20;
constexpr int64_t kWordMask = 0xFFFFFFFF;

Tensor word_of(const Tensor& floats) { return floats.view(at::kInt).to(at::kLong) & kWordMask; }
Tensor float_of(const Tensor& words) { return words.to(at::kInt).view(at::kFloat); }
Tensor down(const Tensor& words, int bits) { return words.bitwise_right_shift(bits); }
Tensor up(const Tensor& words, int bits) { return words.bitwise_left_shift(bits); }

// As a signed number the factor has the same low bits, and a product that fits.
Tensor times(const Tensor& words, uint32_t factor) {
  return words * static_cast<int32_t>(factor) & kWordMask;
}

Tensor noise_of(const Tensor& counter) {
  Tensor mixed = times(counter & kWordMask, kNoiseFactors[0]);
  mixed = times(mixed ^ down(mixed, 15), kNoiseFactors[1]);
  return mixed ^ down(mixed, 16);
}

Tensor offset_word(const Tensor& values, const Tensor& offset) {
  return at::where(values.isnan(), 0x7FC00000, word_of(values) + offset);
}

Tensor upper_half(const Tensor& words) {
  return down(words, 16).to(at::kShort).view(at::kBFloat16);
}

// 2^(scale - 127) for each element.
Tensor spread_powers(const Tensor& scales, int64_t cols) {
  const Tensor powers = float_of(up(scales.to(at::kLong), 23)).unsqueeze(2);
  return powers.expand({-1, -1, kMomentBlock}).flatten(1).narrow(1, 0, cols);
}

// A CPU's FP32 root may come from a library that does not round correctly.
Tensor exact_root(const Tensor& values) {
  return values.is_cpu() ? values.to(at::kDouble).sqrt().to(at::kFloat) : values.sqrt();
}

Tensor whole_weight(WeightForm form, const AdamTensors& part) {
  Tensor weight = part.weight.to(at::kFloat);
  if (form == WeightForm::Master) {
    return at::where(part.extra.to(at::kHalf) == part.weight, part.extra, weight);
  }
  if (form != WeightForm::Remainder) return weight;
  return at::where((weight == 0) & (part.extra < 0), weight,
                   float_of(word_of(weight) + part.extra));
}

void keep_weight(WeightForm form, const AdamTensors& part, const Tensor& weight,
                 const Tensor& noise) {
  if (form == WeightForm::Stochastic) {
    part.weight.copy_(upper_half(offset_word(weight, noise & 0xFFFF)));
  } else if (form == WeightForm::Remainder) {
    const Tensor sum = offset_word(weight, at::full_like(noise, 0x8000));
    part.weight.copy_(upper_half(sum));
    part.extra.copy_((sum & 0xFFFF) - 0x8000);
  } else {
    part.weight.copy_(weight);
    if (form == WeightForm::Master) part.extra.copy_(weight);
  }
}

struct StoredMoment {
  Moments kind;
  Tensor data, scales;
  bool second;

  Tensor read() const {
    return kind == Moments::Fp8 ? decode_moment(data, scales, second) : data.to(at::kFloat);
  }

  void write(const Tensor& values, const Tensor& noise) const {
    if (kind == Moments::Fp8) {
      const auto [codes, new_scales] = encode_moment(values, noise, second);
      data.copy_(codes);
      scales.copy_(new_scales);
    } else {
      data.copy_(kind == Moments::Float32 ? values
                                          : upper_half(offset_word(values, down(noise, 16))));
    }
  }
};

void step_part(const AdamRule& rule, const AdamTensors& part, const Tensor& noise) {
  const StoredMoment firsts{rule.moments, part.first, part.first_scales, false};
  const StoredMoment seconds{rule.moments, part.second, part.second_scales, true};
  const Tensor weight = whole_weight(rule.form, part);
  Tensor grad = part.grad.to(at::kFloat) * rule.grad_sign;
  if (rule.penalty != 0) grad = grad + weight * rule.penalty;
  Tensor first = firsts.read();
  first = first + (grad - first) * rule.first_rate;
  const Tensor second = seconds.read() * rule.beta2 + grad * rule.second_rate * grad;
  const Tensor direction = first / (exact_root(second) * rule.root_correction + rule.eps);
  keep_weight(rule.form, part, weight * rule.keep - direction * rule.step_size, noise);
  firsts.write(first, times(noise, kNoiseFactors[2]));
  seconds.write(second, noise);
}

}  // namespace

std::tuple<Tensor, Tensor> encode_moment(const Tensor& values, const Tensor& noise, bool second) {
  const MomentFormat format = second ? second_moment_format() : first_moment_format();
  const Tensor magnitude = finite_magnitude(values);
  const Tensor amax = pad_to(magnitude, 1, kMomentBlock).unflatten(1, {-1, kMomentBlock}).amax(2);
  const int64_t headroom = int64_t{0x3F800000} + 0x7FFFFF - format.max_bits;
  const Tensor scales = down(word_of(amax) + headroom, 23).clamp_min(kLeastMomentScale);

  const int below_normals = 127 - format.exponent_bias;
  const Tensor scaled = magnitude * spread_powers(254 - scales, values.size(1));
  const Tensor moved = at::maximum(scaled, scaled * 0.5 + std::ldexp(1.0, -format.exponent_bias));
  Tensor codes = down(word_of(moved) + down(noise, 32 - kDroppedMomentBits), kDroppedMomentBits) -
                 (below_normals << 3);
  codes = second ? at::maximum(codes, word_of(magnitude).clamp_max(1))
                 : codes | up(down(word_of(values), 31), 7);
  codes = at::where(values.isfinite(), codes, format.non_finite_code);
  return {codes.to(at::kByte), scales.to(at::kByte)};
}

Tensor decode_moment(const Tensor& codes, const Tensor& scales, bool second) {
  const Tensor narrow =
      second ? up(codes.to(at::kShort), 7).view(at::kHalf) : codes.view(at::kFloat8_e4m3fn);
  return narrow.to(at::kFloat) * spread_powers(scales, codes.size(1));
}

void adam_step(const AdamRule& rule, const AdamTensors& parameter) {
  const int64_t rows = parameter.weight.size(0);
  const int64_t cols = parameter.weight.size(1);
  const int64_t width = std::min(round_up(cols, kMomentBlock), kElementsAtOnce);
  const int64_t height = kElementsAtOnce / width;
  const at::TensorOptions words = parameter.weight.options().dtype(at::kLong);
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t col = 0; col < cols; col += width) {
      AdamTensors part = parameter;
      const auto cut = [&](Tensor& tensor, int64_t step) {
        if (!tensor.defined()) return;
        tensor = tensor.slice(0, row, row + height).slice(1, col / step, (col + width) / step);
      };
      for (Tensor* each : {&part.weight, &part.grad, &part.first, &part.second, &part.extra}) {
        cut(*each, 1);
      }
      for (Tensor* each : {&part.first_scales, &part.second_scales}) cut(*each, kMomentBlock);
      const Tensor row_starts =
          times(at::arange(row, row + part.weight.size(0), words), part.row_stride);
      const Tensor counter = row_starts.unsqueeze(1) + at::arange(part.weight.size(1), words) +
                             (col + part.key + part.origin);
      step_part(rule, part, noise_of(counter));
    }
  }
}

}  // namespace tfp8::portable
