// Which operands are cast, and how they are multiplied, for fprop, dgrad and wgrad.
#include "layers/linear.h"

#include "layers/stored.h"
#include "ops/operator.h"

namespace tfp8::layers {
namespace {

bool is_fast(Precision precision) { return precision == Precision::FastFp8; }

// Conv1D stores its weight as [in, out]. It is read in place, and the two layouts trade roles.
bool is_flipped(const Weights& weights) {
  const Tensor& first = weights.parts[0];
  return weights.parts.size() == 1 && first.sym_stride(0) == 1 && first.sym_stride(1) > 1;
}

SourceTensors as_stored(const Weights& weights) {
  return {is_flipped(weights) ? std::vector{weights.parts[0].t()} : weights.parts};
}

// The weight of fprop. For a plain weight it also prepares dgrad, and so is called even if fprop is
// not in FP8; the result then means nothing.
Operand forward_weight(Linear& linear) {
  const Plan& plan = linear.plan;
  const Weights& weights = linear.weights;
  const bool fp8 = is_fp8(plan.forward);
  switch (weights.store) {
    case WeightStore::Cached:
      return weights.straight;
    case WeightStore::Gathered:
    case WeightStore::Frozen:
      return fp8 ? stored_operand(weights.straight) : Operand{};
    case WeightStore::Plain:
      break;
  }
  // Finer scales follow the other axis in the backward pass, and are measured again there.
  const bool per_tensor = plan.specs[kWeight].grain == Grain::Tensor;
  const bool dgrad_needs_scale = per_tensor && linear.needs.input && is_fp8(plan.input_grad);
  if (!fp8 && !dgrad_needs_scale && plan.recording != Recording::Calibrating) return {};
  const bool flipped = is_flipped(weights);
  CastResult cast = linear.cast(kWeight, as_stored(weights),
                                {.straight = fp8 && !flipped, .transposed = fp8 && flipped});
  if (per_tensor) linear.weight_record = cast.straight.scales;
  return std::move(flipped ? cast.transposed : cast.straight);
}

// A plain weight, in the backward pass.
Operand cast_weight_again(const Linear& linear, bool transposed) {
  const Weights& weights = linear.weights;
  const bool turned = transposed != is_flipped(weights);
  const CastOutputs outputs{.straight = !turned, .transposed = turned};
  const CastSpec& spec = linear.plan.specs[kWeight];
  CastResult cast =
      spec.grain == Grain::Tensor
          ? ops::cast_again(as_stored(weights), spec.format, linear.weight_record, outputs)
          : ops::cast_blocks(as_stored(weights), spec, outputs);
  return std::move(turned ? cast.transposed : cast.straight);
}

// The weight of dgrad.
Operand transposed_weight(const Linear& linear) {
  const Weights& weights = linear.weights;
  switch (weights.store) {
    case WeightStore::Cached:
      return weights.transposed;
    case WeightStore::Gathered:
    case WeightStore::Frozen:
      return transposed_operand(weights.straight);
    case WeightStore::Plain:
      break;
  }
  return cast_weight_again(linear, /*transposed=*/true);
}

// A frozen weight has a matrix for each expert already.
Operand by_expert(const Linear& linear, const Operand& weight, bool transposed) {
  const bool joined = linear.stack && weight.data.defined() && weight.data.dim() == 2;
  return joined ? linear.stack->operand_of(weight, transposed) : weight;
}

// The weight of a product in high precision.
Tensor plain_weight(const Linear& linear) {
  const Weights& weights = linear.weights;
  if (weights.store == WeightStore::Frozen) {
    return rounded(dequantize_stored(weights.straight.data, weights.straight.scales), linear.dtype);
  }
  const Tensor matrix = plain({weights.parts}, linear.dtype);
  return linear.stack ? linear.stack->weights_of(matrix) : matrix;
}

// The weight as fprop saw it, widened. As ever, backward casts it again instead of keeping it.
Tensor dequantized_weight(const Linear& linear) {
  const Weights& weights = linear.weights;
  if (weights.store == WeightStore::Frozen) return plain_weight(linear);
  Operand operand = weights.straight;
  if (weights.store == WeightStore::Plain)
    operand = cast_weight_again(linear, /*transposed=*/false);
  const Tensor matrix =
      rounded(ops::dequantize(operand, weights.rows(), weights.cols()), linear.dtype);
  return linear.stack ? linear.stack->weights_of(matrix) : matrix;
}

// Only recipes that measure every scale ask for this, so the cast needs no state.
Tensor dequantized_input(const Linear& linear, const Tensor& input) {
  const CastSpec& spec = linear.plan.specs[kInput];
  const CastOutputs outputs{.straight = true};
  const CastResult cast = spec.grain == Grain::Tensor
                              ? ops::cast({{input}}, spec, {}, /*raise_amax=*/false, outputs)
                              : ops::cast_blocks({{input}}, spec, outputs);
  return rounded(ops::dequantize(cast.straight, input.sym_size(0), input.sym_size(1)),
                 linear.dtype);
}

bool dgrad_is_fp8(const Linear& linear) {
  const Weights& weights = linear.weights;
  return is_fp8(linear.plan.input_grad) &&
         (weights.store != WeightStore::Frozen || can_transpose(weights.straight.spec.grain));
}

// Then dgrad casts the output's gradient itself, with those scales in it.
bool folds_row_scales(const Linear& linear) {
  const Weights& weights = linear.weights;
  return weights.store == WeightStore::Frozen && weights.straight.spec.grain == Grain::Row;
}

SourceTensors with_row_scales(const Linear& linear, const Tensor& grad) {
  const Operand& stored = linear.weights.straight;
  if (!linear.stack) return times_row_scales(grad, stored);
  // BF16 holds any power of two, and so the product too, in half the room.
  const bool narrow = grad.scalar_type() == at::kBFloat16 && !stored.spec.free_scales;
  const Tensor scales = rounded(stored.scales.squeeze(2), narrow ? at::kBFloat16 : at::kFloat);
  return {{linear.stack->spread(scales, grad.sym_size(0)).mul_(grad)}};
}

bool records_amax(const Linear& linear, Role role) {
  return linear.state[role].record.defined() && linear.plan.recording != Recording::Off;
}

void tally(const ops::RoleState& state, const SourceTensors& source, const CastResult& cast) {
  if (!state.tally.defined()) return;
  ops::tally(state.tally, plain(source, source.parts[0].scalar_type()), cast.straight);
}

}  // namespace

void Linear::list_parameters(Slots& slots) {
  for (Tensor& part : weights.parts) slots.push_back(&part);
  if (bias_dtype) slots.push_back(&bias);
}

void Linear::list_saved(Slots& slots) {
  slots.push_back(&weight_record);
  if (stack) slots.insert(slots.end(), {&stack->groups.ends, &stack->groups.table});
  for (Tensor& part : weights.parts) slots.push_back(&part);
  if (weights.store != WeightStore::Plain) {
    slots.insert(slots.end(), {&weights.straight.data, &weights.straight.scales,
                               &weights.transposed.data, &weights.transposed.scales});
  }
}

void Linear::find_needs(bool input_needs_grad, Wanted& wanted) {
  needs = {input_needs_grad, wanted.any_of_next(weights.parts.size()),
           wanted.any_of_next(bias_dtype ? 1 : 0)};
}

CastOutputs Linear::input_layouts() const {
  return {is_fp8(plan.forward), needs.weight && is_fp8(plan.weight_grad)};
}

// One read of the gradient gives both layouts and the bias gradient.
CastOutputs Linear::gradient_layouts() const {
  return {needs.input && dgrad_is_fp8(*this) && !folds_row_scales(*this),
          needs.weight && is_fp8(plan.weight_grad),
          needs.bias && !stack ? bias_dtype : std::nullopt};
}

bool Linear::reads_plain_gradient() const {
  const CastOutputs layouts = gradient_layouts();
  return needs.input != layouts.straight || needs.weight != layouts.transposed ||
         (needs.bias && (stack || !is_wanted(layouts)));
}

CastResult Linear::cast(Role role, const SourceTensors& source, CastOutputs outputs) const {
  CastSpec spec = plan.specs[role];
  const bool hinted = role == kWeight && weights.hint.defined();
  if (hinted) spec.source = ScaleSource::Hinted;
  CastResult result = spec.grain == Grain::Tensor
                          ? ops::cast(source, spec, hinted ? weights.hint : state[role].record,
                                      records_amax(*this, role), outputs)
                          : ops::cast_blocks(source, spec, outputs);
  tally(state[role], source, result);
  return result;
}

void Linear::note_cast(Role role, const SourceTensors& source, const CastResult& cast) const {
  if (records_amax(*this, role)) ops::raise_amax(state[role].record, cast.straight.scales);
  tally(state[role], source, cast);
}

Factors Linear::factors(const Operand& input, const Tensor& plain_input,
                        const c10::SymInt& tokens) {
  const Operand weight = forward_weight(*this);
  return {.input = input,
          .weight = is_fp8(plan.forward) ? by_expert(*this, weight, /*transposed=*/false) : weight,
          .plain_input = plain_input,
          .plain_weight = is_fp8(plan.forward) ? Tensor() : plain_weight(*this),
          .bias = rounded(std::exchange(bias, Tensor()), dtype),
          .sizes = {tokens, outputs(), inputs()},
          .dtype = dtype,
          .precision = plan.forward,
          .stack = stack};
}

Tensor Factors::multiply() const {
  if (stack && is_fp8(precision)) {
    return ops::grouped_product(input, weight, stack->groups, sizes, bias, dtype,
                                is_fast(precision));
  }
  if (stack) {
    const Tensor sums = ops::grouped_matmul(plain_input, plain_weight, stack->groups);
    return bias.defined() ? sums + stack->spread(bias, sizes.rows) : sums;
  }
  if (!is_fp8(precision)) return at::linear(plain_input, plain_weight, bias);
  return ops::product(input, weight, sizes, bias, dtype, is_fast(precision));
}

Linear::Gradient Linear::gradient(const SourceTensors& source, bool also_plain) const {
  Gradient grad{.cast = {}, .plain = {}, .tokens = source.rows()};
  if (is_wanted(gradient_layouts())) grad.cast = cast(kGradOutput, source, gradient_layouts());
  if (also_plain || reads_plain_gradient()) grad.plain = plain(source, dtype);
  return grad;
}

void Linear::add_input_gradient(const Gradient& grad, at::ScalarType input_dtype,
                                Tensor& sum) const {
  if (!dgrad_is_fp8(*this)) {
    const Tensor weight =
        plan.input_grad == Precision::Dequantized ? dequantized_weight(*this) : plain_weight(*this);
    const Tensor sums = stack
                            ? ops::grouped_matmul(grad.plain, weight.transpose(1, 2), stack->groups)
                            : grad.plain.mm(weight);
    const Tensor term = rounded(sums, input_dtype);
    sum = sum.defined() ? sum.add_(term) : term;
    return;
  }
  const bool fast = is_fast(plan.input_grad);
  const Operand dy =
      folds_row_scales(*this)
          ? cast(kGradOutput, with_row_scales(*this, grad.plain), {.straight = true}).straight
          : grad.cast.straight;
  const Operand weight = by_expert(*this, transposed_weight(*this), /*transposed=*/true);
  const ops::ProductSizes sizes{grad.tokens, inputs(), outputs()};
  if (stack) {
    TORCH_INTERNAL_ASSERT(!sum.defined(), "experts share their input with no other projection");
    sum = ops::grouped_product(dy, weight, stack->groups, sizes, {}, input_dtype, fast);
  } else if (sum.defined()) {
    ops::product_into(sum, dy, weight, sizes.depth, /*accumulate=*/true, fast);
  } else {
    sum = ops::product(dy, weight, sizes, {}, input_dtype, fast);
  }
}

Tensor Linear::weight_gradient(const Gradient& grad, const Operand& input_transposed,
                               const Tensor& plain_input) const {
  const at::ScalarType weight_dtype = weights.parts[0].scalar_type();
  if (!is_fp8(plan.weight_grad)) {
    const Tensor input = plan.weight_grad == Precision::Dequantized
                             ? dequantized_input(*this, plain_input)
                             : plain_input;
    const Tensor result =
        stack ? stack->matrix_of(ops::grouped_matmul(grad.plain.t(), input.t(), stack->groups))
              : grad.plain.t().mm(input);
    if (!main_grad.defined()) return rounded(result, weight_dtype);
    plan.overwrite_main_grad ? main_grad.copy_(result) : main_grad.add_(result);
    return {};
  }
  const Operand& dy = grad.cast.transposed;
  const bool fast = is_fast(plan.weight_grad);
  if (stack) return stack->matrix_gradient(dy, input_transposed, weight_dtype, fast);
  if (main_grad.defined()) {
    ops::product_into(main_grad, dy, input_transposed, grad.tokens, !plan.overwrite_main_grad,
                      fast);
    return {};
  }
  if (is_flipped(weights)) {
    return ops::product(input_transposed, dy, {weights.cols(), weights.rows(), grad.tokens}, {},
                        weight_dtype, fast)
        .t();
  }
  return ops::product(dy, input_transposed, {weights.rows(), weights.cols(), grad.tokens}, {},
                      weight_dtype, fast);
}

void Linear::share_out(const Tensor& weight_grad, Tensor* out) const {
  if (!weight_grad.defined()) return;
  c10::SymInt start = 0;
  for (const Tensor& part : weights.parts) {
    *out++ = weights.parts.size() == 1 ? weight_grad
                                       : weight_grad.narrow_symint(0, start, part.sym_size(0));
    start += part.sym_size(0);
  }
}

Tensor Linear::bias_gradient(const Gradient& grad) const {
  if (stack) return rounded(stack->sums(grad.plain), bias_dtype.value_or(dtype));
  if (is_wanted(gradient_layouts())) return grad.cast.sums;
  return rounded(grad.plain.sum(0), bias_dtype.value_or(dtype));
}

}  // namespace tfp8::layers
