// Weights that arrive in FP8, frozen or gathered: unpadded, in one layout, and with their scales as
// a checkpoint holds them. docs/frozen-weights.md gives those shapes. Experts' bytes and scales
// have a first axis more, and row or tile scales.
#pragma once

#include "backends/operand.h"

namespace tfp8::layers {

// The right operand of fprop.
Operand stored_operand(const Operand& stored);

// Whether dgrad, which contracts the weight's rows, can read these bytes. A scale for each part of
// a row can be applied neither before that sum nor after it.
constexpr bool can_transpose(Grain grain) { return grain != Grain::Block && grain != Grain::Micro; }

// The right operand of dgrad. Row scales are left out: see `times_row_scales`.
Operand transposed_operand(const Operand& stored);

// The output's gradient with the weight's row scales folded in, for the cast to compute on its way.
SourceTensors times_row_scales(const Tensor& grad, const Operand& stored);

// In FP32. The shape and dtype of `scale_inv` give its grain.
Tensor dequantize_stored(const Tensor& bytes, const Tensor& scale_inv);

// With zeros along the last two axes, to multiples of the steps.
Tensor padded_to(const Tensor& matrix, int64_t row_step, int64_t col_step);

}  // namespace tfp8::layers
