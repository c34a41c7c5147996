#include "layers/linear.h"

#include "ops/operator.h"

namespace tfp8::layers {
namespace {

using ops::CastOutputs;
using ops::CastResult;
using ops::SourceTensors;

bool is_fp8(Precision precision) { return precision != Precision::High; }
bool is_fast(Precision precision) { return precision == Precision::FastFp8; }

CastResult cast_operand(const Stage& stage, Operand operand, const SourceTensors& source,
                        CastOutputs outputs) {
  const Tensor stored = stage.state.empty() ? Tensor() : stage.state[operand];
  const bool record = stored.defined() && stage.plan.recording != Recording::Off;
  return ops::cast(source, stage.plan.rules[operand], stored, record, outputs);
}

// Tensor::to would return its argument, which no operator below autograd may do.
Tensor rounded(const Tensor& tensor, at::ScalarType dtype) {
  return !tensor.defined() || tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

Tensor plain(const SourceTensors& source, at::ScalarType dtype) {
  const bool as_is =
      source.producer == Producer::Identity && source.parts.size() == 1 && !source.keep.defined();
  return rounded(as_is ? source.parts[0] : ops::produce(source), dtype);
}

// Conv1D stores its weight as [in, out]. It is read in place, and the two layouts trade roles.
bool is_flipped(const Weights& weights) {
  const Tensor& first = weights.parts[0];
  return weights.parts.size() == 1 && first.sym_stride(0) == 1 && first.sym_stride(1) > 1;
}

SourceTensors as_stored(const Weights& weights) {
  return {is_flipped(weights) ? std::vector{weights.parts[0].t()} : weights.parts};
}

// Stored and gathered weights come without padding.
Tensor pad(const Tensor& bytes) {
  const c10::SymInt rows = ops::sym_padded(bytes.sym_size(0)) - bytes.sym_size(0);
  const c10::SymInt cols = ops::sym_padded(bytes.sym_size(1)) - bytes.sym_size(1);
  return rows == 0 && cols == 0 ? bytes : at::constant_pad_nd_symint(bytes, {0, cols, 0, rows});
}

Tensor transposed_weight(const Stage& stage, const Weights& weights, const Kept& kept) {
  if (weights.cast.size() == 3) return weights.cast[2];
  if (weights.cast.size() == 2) return pad(weights.cast[0]).t().contiguous();
  const bool flipped = is_flipped(weights);
  const CastResult w =
      ops::cast_again(as_stored(weights), stage.plan.rules[kWeight].format, kept.weight_record,
                      {.data = flipped, .transposed = !flipped});
  return flipped ? w.data : w.transposed;
}

}  // namespace

Plan Plan::parse(at::IntArrayRef fields) {
  constexpr size_t kRules = kOperands * ops::kRuleSize;
  TORCH_CHECK_VALUE(fields.size() == kRules + 5, "plan must have ", kRules + 5, " entries, not ",
                    fields);
  const auto rule = [&](size_t i) {
    return ops::parse_rule(fields.slice(i * ops::kRuleSize, ops::kRuleSize));
  };
  const auto precision = [&](size_t i) {
    return ops::parse_enum(fields[kRules + i], Precision::High, "precision");
  };
  return {{rule(kInput), rule(kWeight), rule(kGradOutput)},
          precision(0),
          precision(1),
          precision(2),
          ops::parse_enum(fields[kRules + 3], Recording::Calibrating, "recording mode"),
          fields[kRules + 4] != 0};
}

c10::SymInt Weights::rows() const {
  c10::SymInt total = 0;
  for (const Tensor& part : parts) total += part.sym_size(0);
  return total;
}

Tensor linear_forward(const Stage& stage, const SourceTensors& input, const Weights& weights,
                      const Tensor& bias, Needs needs, Kept& kept) {
  const Plan& plan = stage.plan;
  const bool fp8 = is_fp8(plan.forward);
  const bool calibrating = plan.recording == Recording::Calibrating;

  CastResult x;
  const bool transpose = needs.weight && is_fp8(plan.weight_grad);
  if (fp8 || transpose || calibrating) {
    x = cast_operand(stage, kInput, input, {.data = fp8, .transposed = transpose});
    if (transpose) kept.input_transposed = x.transposed, kept.input_record = x.record;
  }
  CastResult w;
  if (!weights.cast.empty()) {
    w.data = pad(weights.cast[0]);
    w.record = weights.cast[1];
  } else if (fp8 || (needs.input && is_fp8(plan.input_grad)) || calibrating) {
    const bool flipped = is_flipped(weights);
    w = cast_operand(stage, kWeight, as_stored(weights),
                     {.data = fp8 && !flipped, .transposed = fp8 && flipped});
    if (flipped) w.data = w.transposed;
  }
  kept.weight_record = w.record;

  const Tensor rounded_bias = rounded(bias, stage.dtype);
  if (!fp8) {
    return at::linear(plain(input, stage.dtype), plain({weights.parts}, stage.dtype), rounded_bias);
  }
  return ops::product({x.data, x.record, plan.rules[kInput].format},
                      {w.data, w.record, plan.rules[kWeight].format}, input.parts[0].sym_size(0),
                      weights.rows(), rounded_bias, stage.dtype, is_fast(plan.forward));
}

Gradients linear_backward(const Stage& stage, const SourceTensors& grad, const SourceTensors& input,
                          const Weights& weights, const Kept& kept, Needs needs,
                          at::ScalarType input_dtype, at::ScalarType bias_dtype) {
  const Plan& plan = stage.plan;
  const Format grad_format = plan.rules[kGradOutput].format;
  const bool fp8_input = needs.input && is_fp8(plan.input_grad);
  const bool fp8_weight = needs.weight && is_fp8(plan.weight_grad);
  Gradients result;

  // One read of the gradient gives both layouts and the bias gradient.
  CastResult g;
  if (fp8_input || fp8_weight) {
    g = cast_operand(
        stage, kGradOutput, grad,
        {fp8_input, fp8_weight, needs.bias ? std::optional(bias_dtype) : std::nullopt});
    if (needs.bias) result.bias = g.sums;
  }
  const bool plain_bias = needs.bias && !result.bias.defined();
  Tensor dy;
  if (needs.input != fp8_input || needs.weight != fp8_weight || plain_bias)
    dy = plain(grad, stage.dtype);
  if (plain_bias) result.bias = rounded(dy.sum(0), bias_dtype);

  if (fp8_input) {
    result.input = ops::product(
        {g.data, g.record, grad_format},
        {transposed_weight(stage, weights, kept), kept.weight_record, plan.rules[kWeight].format},
        grad.parts[0].sym_size(0), weights.cols(), {}, input_dtype, is_fast(plan.input_grad));
  } else if (needs.input) {
    result.input = rounded(dy.mm(plain({weights.parts}, stage.dtype)), input_dtype);
  }

  const at::ScalarType weight_dtype = weights.parts[0].scalar_type();
  if (fp8_weight) {
    const ops::Fp8Tensor left{g.transposed, g.record, grad_format};
    const ops::Fp8Tensor right{kept.input_transposed, kept.input_record, plan.rules[kInput].format};
    if (stage.main_grad.defined()) {
      ops::product_into(stage.main_grad, left, right, !plan.overwrite_main_grad,
                        is_fast(plan.weight_grad));
    } else if (is_flipped(weights)) {
      result.weight = ops::product(right, left, weights.cols(), weights.rows(), {}, weight_dtype,
                                   is_fast(plan.weight_grad))
                          .t();
    } else {
      result.weight = ops::product(left, right, weights.rows(), weights.cols(), {}, weight_dtype,
                                   is_fast(plan.weight_grad));
    }
  } else if (needs.weight) {
    const Tensor dw = dy.t().mm(plain(input, stage.dtype));
    if (stage.main_grad.defined()) {
      plan.overwrite_main_grad ? stage.main_grad.copy_(dw) : stage.main_grad.add_(dw);
    } else {
      result.weight = rounded(dw, weight_dtype);
    }
  }
  return result;
}

}  // namespace tfp8::layers
