#include "layers/experts.h"

#include <algorithm>

namespace tfp8::layers {

void ExpertStep::list_parameters(Slots& slots) {
  linear.list_parameters(slots);
  for (ExpertBranch& branch : branches) slots.insert(slots.end(), {&branch.down, &branch.up});
}

void ExpertStep::list_saved(Slots& slots) {
  slots.insert(slots.end(), {&input_transposed.data, &input_transposed.scales});
  list_tensors(input, slots);
  linear.list_saved(slots);
  for (ExpertBranch& branch : branches) {
    slots.insert(slots.end(), {&branch.down, &branch.up, &branch.narrow});
  }
}

bool ExpertStep::find_needs(bool input_needs_grad, Wanted& wanted) {
  linear.find_needs(input_needs_grad, wanted);
  bool any = linear.needs.any();
  for (ExpertBranch& branch : branches) {
    branch.needs_down = wanted.any_of_next(1);
    branch.needs_up = wanted.any_of_next(1);
    any = any || branch.needs_down || branch.needs_up;
  }
  return any;
}

const ops::Groups& ExpertStep::groups() const {
  TORCH_INTERNAL_ASSERT(linear.stack.has_value());
  return linear.stack->groups;  // NOLINT(bugprone-unchecked-optional-access)
}

bool ExpertStep::reads_plain_input() const {
  return linear.reads_plain_input() ||
         std::any_of(branches.begin(), branches.end(),
                     [](const ExpertBranch& branch) { return branch.needs_down; });
}

SourceTensors ExpertStep::forward(const SourceTensors& source, ForwardPass& pass) {
  input_dtype = source.parts[0].scalar_type();
  CastOutputs layouts = linear.input_layouts();
  if (reads_plain_input() || (layouts.transposed && casts_input_again)) input = source;
  layouts.transposed = layouts.transposed && !casts_input_again;
  CastResult cast = is_wanted(layouts) ? linear.cast(kInput, source, layouts) : CastResult{};
  if (layouts.transposed) input_transposed = std::move(cast.transposed);

  const bool needs_plain = !branches.empty() || linear.plan.forward == Precision::High;
  const Tensor plain_input = needs_plain ? plain(source, linear.dtype) : Tensor();
  Tensor output = linear.factors(cast.straight, plain_input, source.rows()).multiply();
  for (ExpertBranch& branch : branches) {
    branch.narrow = ops::grouped_matmul(plain_input, rounded(branch.down, linear.dtype), groups());
    const Tensor term =
        ops::grouped_matmul(branch.narrow, rounded(branch.up, linear.dtype), groups());
    output = output.add(term, branch.scale);
  }
  return {.parts = {std::move(output)}, .keep = pass.keep.between};
}

void ExpertStep::differentiate(const ExpertBranch& branch, const Tensor& grad,
                               const Tensor& plain_input, Tensor& input_grad, Tensor* out) const {
  const auto flipped = [&](const Tensor& matrices) {
    return rounded(matrices, linear.dtype).transpose(1, 2);
  };
  if (branch.needs_up) {
    out[1] = ops::grouped_matmul(grad.t(), branch.narrow.t(), groups()) * branch.scale;
  }
  if (!branch.needs_down && !input_grad.defined()) return;
  const Tensor narrow_grad = ops::grouped_matmul(grad, flipped(branch.up), groups()) * branch.scale;
  if (branch.needs_down) out[0] = ops::grouped_matmul(narrow_grad.t(), plain_input.t(), groups());
  if (!input_grad.defined()) return;
  input_grad.add_(ops::grouped_matmul(narrow_grad, flipped(branch.down), groups()));
}

SourceTensors ExpertStep::backward(const SourceTensors& grad, const BackwardPass& /*pass*/,
                                   Tensor* out) const {
  if (grad.parts.empty()) return {};
  const Linear::Gradient own = linear.gradient(grad, /*also_plain=*/!branches.empty());
  const Tensor plain_input = reads_plain_input() ? plain(input, linear.dtype) : Tensor();
  Tensor input_grad;
  if (linear.needs.input) linear.add_input_gradient(own, input_dtype, input_grad);
  if (linear.needs.weight) {
    const Operand transposed =
        casts_input_again && linear.input_layouts().transposed
            ? ops::cast_blocks(input, linear.plan.specs[kInput], {.transposed = true}).transposed
            : input_transposed;
    linear.share_out(linear.weight_gradient(own, transposed, plain_input), out);
  }
  out += linear.weights.parts.size();
  if (linear.needs.bias) *out = linear.bias_gradient(own);
  if (linear.bias_dtype) ++out;
  for (const ExpertBranch& branch : branches) {
    differentiate(branch, own.plain, plain_input, input_grad, out);
    out += 2;
  }
  return input_grad.defined() ? SourceTensors{{std::move(input_grad)}} : SourceTensors{};
}

}  // namespace tfp8::layers
