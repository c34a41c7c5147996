// The portable backend: every primitive in plain ATen, for any device. `check` compares against it.
#pragma once

#include "backends/backend.h"

namespace tfp8::portable {

const Backend& backend();

// The product without FP8 tensor cores, for one that another backend has declined.
void widened_product(const Tensor& out, const ProductTensors& product);

inline at::ScalarType fp8_type(Format format) {
  switch (format) {
    case Format::E4M3:
      return at::kFloat8_e4m3fn;
    case Format::E5M2:
      return at::kFloat8_e5m2;
  }
  __builtin_unreachable();
}

inline Tensor tensor_scale_inv(const Operand& operand) {
  return operand.scales.dim() == 0 ? operand.scales : operand.scales[kScaleInv];
}

// The steps of a cast, on FP32 values. Inf and NaN have no magnitude.
Tensor finite_magnitude(const Tensor& values);
Tensor fresh_scale(const Tensor& amax, const ScaleRule& rule);
Tensor to_fp8(const Tensor& values, const Tensor& scale, Format format);

// Casts a padded FP32 matrix with fine-grained scales along its rows.
Operand cast_rows(const Tensor& values, const CastSpec& spec);
// Appends zeros, up to a multiple of each step.
Tensor pad_to(const Tensor& matrix, int64_t row_step, int64_t col_step);
// The fine-grained scale of each element of an unpadded matrix.
Tensor element_scales(const Tensor& values, Format format, Grain grain);
// An operand's inverse scales as [padded rows, blocks], whatever their layout.
Tensor block_scale_inv(const Operand& operand);
// In FP32, padded.
Tensor dequantize(const Operand& operand);

void adam_step(const AdamRule& rule, const AdamTensors& parameter);
// Between an FP32 matrix and its 8-bit form: codes, and a scale for each block. The top bits of
// `noise`, an int64 word for each element, decide the rounding.
std::tuple<Tensor, Tensor> encode_moment(const Tensor& values, const Tensor& noise, bool second);
Tensor decode_moment(const Tensor& codes, const Tensor& scales, bool second);

void cross_entropy(const Tensor& losses, const LossTensors& loss);

}  // namespace tfp8::portable
