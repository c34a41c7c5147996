// The portable backend: every primitive in plain ATen, for any device. `check` compares against it.
#pragma once

#include "ops/ops.h"

namespace tfp8::ops::portable {

// In FP32, or FP64 for FP64 input.
Tensor produce(const SourceTensors& source);
CastResult cast(const SourceTensors& source, const ScaleRule& rule, const Tensor& stored,
                bool measure, bool record, CastOutputs outputs);

// In FP32, with padded columns.
Tensor product(const Fp8Tensor& left, const Fp8Tensor& right, int64_t rows, bool try_scaled_mm);

// Takes its options from `update`, and ignores the pointers there.
void update_scales(const Tensor& state, const ScaleUpdate& update, const Tensor& chosen_amax,
                   const Tensor& chosen_scale);

Tensor norm_stats(const Tensor& input, bool centered, double eps);
std::tuple<Tensor, Tensor> norm_backward(const Tensor& grad, const Tensor& input,
                                         const Tensor& stats, const Tensor& gain, bool centered,
                                         bool zero_centered);

Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved);
Tensor add_residual(const Tensor& branch, const Tensor& skip, const Tensor& bias,
                    const Tensor& mask, double scale, const Tensor& row_scale);

}  // namespace tfp8::ops::portable
