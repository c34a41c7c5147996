// The primitive operators, called through the dispatcher so that torch.compile sees each one.
#pragma once

#include <array>
#include <tuple>

#include "backends/operand.h"
#include "core/kernel_backend.h"
#include "ops/arguments.h"

namespace tfp8::ops {

// For Grain::Tensor. `stored` is the delayed record, if the spec has one. With `raise_amax`, its
// amax is updated.
CastResult cast(const SourceTensors& source, const CastSpec& spec, const Tensor& stored,
                bool raise_amax, CastOutputs outputs);
// Casts at the scale of an earlier cast's record, without measuring.
CastResult cast_again(const SourceTensors& source, Format format, const Tensor& record,
                      CastOutputs outputs);
// The gate's and the value's half of a gated activation's gradient, each with its own scale.
std::array<CastResult, 2> cast_halves(SourceTensors source, const CastSpec& spec,
                                      const std::array<Tensor, 2>& stored, CastOutputs outputs);
// Raises the amax of delayed state to that of a cast which was made without it.
void raise_amax(const Tensor& state, const Tensor& record);
CastResult cast_blocks(const SourceTensors& source, const CastSpec& spec, CastOutputs outputs);
Tensor produce(const SourceTensors& source);
// Padded, from bytes that need not be.
Tensor transpose_bytes(const Tensor& bytes);

// left[rows, depth] * right[cols, depth]^T, before padding.
struct ProductSizes {
  c10::SymInt rows, cols, depth;
};

Tensor product(const Operand& left, const Operand& right, ProductSizes sizes, const Tensor& bias,
               at::ScalarType dtype, bool fast_accumulation);
void product_into(const Tensor& out, const Operand& left, const Operand& right, c10::SymInt depth,
                  bool accumulate, bool fast_accumulation);

// A product for each expert (grouped gemm), in one of two forms:
//   left[rows, k] and right[experts, cols, k] give [rows, cols]. The groups divide the rows.
//   left[rows, k] and right[cols, k] give [experts, rows, cols]. The groups divide k.
// Each expert has a grid of scales if it has a matrix. `bias` is [experts, cols], in the first
// form.
Tensor grouped_product(const Operand& left, const Operand& right, const Groups& groups,
                       ProductSizes sizes, const Tensor& bias, at::ScalarType dtype,
                       bool fast_accumulation);
// The same in high precision, from operands that are not padded.
Tensor grouped_matmul(const Tensor& left, const Tensor& right, const Groups& groups);

// As in KernelBackend. `weights` may be undefined, and is otherwise FP32 (FP64 for FP64 rows).
Tensor combine(const Tensor& rows, const Tensor& positions, const Tensor& weights);
Tensor dot_rows(const Tensor& rows, const Tensor& positions, const Tensor& tokens);

// The first `rows` and `cols` of an operand, in FP32.
Tensor dequantize(const Operand& operand, c10::SymInt rows, c10::SymInt cols);

// Adds what the cast that gave `operand` did to `values` into `totals`.
void tally(const Tensor& totals, const Tensor& values, const Operand& operand);

Tensor norm_stats(const Tensor& input, bool centered, double eps);
// The input's gradient plus `skip`, if defined, and the gain's and shift's as two rows.
std::tuple<Tensor, Tensor> norm_backward(const Tensor& grad, const Tensor& input,
                                         const Tensor& stats, const Tensor& gain, bool centered,
                                         bool zero_centered, const Tensor& skip = {});

Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, RotaryForm form);

// As in Residual. Undefined tensors are left out.
Tensor add_residual(const Tensor& branch, const Tensor& skip, const Tensor& bias,
                    const Tensor& mask, double scale, const Tensor& row_scale,
                    at::ScalarType dtype);

// Each row's loss. With `factors`, the gradient of each row times its factor overwrites `logits`.
// `class_weights` may be undefined too. Both are FP32, or FP64 for FP64 logits.
Tensor cross_entropy_rows(const Tensor& logits, const Tensor& targets, const Tensor& class_weights,
                          const Tensor& factors, const LossForm& form);

}  // namespace tfp8::ops
