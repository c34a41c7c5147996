#include "layers/steps.h"

#include <algorithm>

namespace tfp8::layers {

void NormStep::list_parameters(Slots& slots) {
  slots.push_back(&gain);
  if (has_shift) slots.push_back(&shift);
}

void NormStep::list_saved(Slots& slots) { slots.insert(slots.end(), {&input, &stats, &gain}); }

bool NormStep::find_needs(bool input_needs_grad, Wanted& wanted) {
  needs_grad = wanted.any_of_next(has_shift ? 2 : 1) || input_needs_grad;
  return needs_grad;
}

SourceTensors NormStep::forward(SourceTensors source, ForwardPass& pass) {
  const Tensor& x = source.parts[0];
  source.producer = Producer::Norm;
  source.zero_centered = zero_centered;
  source.aux = ops::norm_stats(x, centered, eps);
  source.gain = gain;
  source.shift = std::exchange(shift, Tensor());
  if (returned) pass.extras.push_back(ops::produce(source));
  if (passes_input) pass.extras.push_back(x);
  if (needs_grad) {
    input = x;
    stats = source.aux;
  }
  return source;
}

SourceTensors NormStep::backward(const SourceTensors& grad, const BackwardPass& pass,
                                 Tensor* out) const {
  if (!needs_grad) return {};
  Tensor total = grad.parts.empty() ? Tensor() : plain(grad, input.scalar_type());
  if (returned && pass.extras[0].defined()) {
    const Tensor extra =
        plain({.parts = {pass.extras[0]}, .keep = pass.keep.input}, input.scalar_type());
    total = total.defined() ? total + extra : extra;
  }
  const Tensor skip = passes_input ? pass.extras.back() : Tensor();
  if (!total.defined()) return skip.defined() ? SourceTensors{{skip}} : SourceTensors{};

  auto [result, sums] =
      ops::norm_backward(total, input, stats, gain, centered, zero_centered, skip);
  // The engine rounds each to its parameter's dtype.
  out[0] = sums[0];
  if (has_shift) out[1] = sums[1];
  return {{std::move(result)}};
}

void ActivationStep::list_saved(Slots& slots) {
  for (Tensor& part : input) slots.push_back(&part);
}

bool ActivationStep::find_needs(bool input_needs_grad, Wanted& /*wanted*/) {
  needs_grad = input_needs_grad;
  return needs_grad;
}

SourceTensors ActivationStep::forward(SourceTensors source, ForwardPass& /*pass*/) {
  if (needs_grad) input = source.parts;
  source.producer = Producer::Activation;
  source.activation = kind;
  source.gated = gated;
  return source;
}

SourceTensors ActivationStep::backward(const SourceTensors& grad, const BackwardPass& pass,
                                       Tensor* /*out*/) const {
  if (!needs_grad || grad.parts.empty()) return {};
  return {.parts = input,
          .side_by_side = input.size() > 1,
          .producer = Producer::ActivationGrad,
          .activation = kind,
          .gated = gated,
          .aux = grad.parts[0],
          .keep = pass.keep.between};
}

SourceTensors SplitStep::forward(SourceTensors source, ForwardPass& /*pass*/) const {
  source.parts = source.parts[0].unsafe_split_with_sizes(widths, 1);
  source.side_by_side = true;
  return source;
}

SourceTensors SplitStep::backward(const SourceTensors& grad, const BackwardPass& /*pass*/,
                                  Tensor* /*out*/) const {
  if (grad.parts.empty()) return {};
  const Tensor& given = *std::find_if(grad.parts.begin(), grad.parts.end(),
                                      [](const Tensor& part) { return part.defined(); });
  SourceTensors whole = grad;
  for (size_t i = 0; i < widths.size(); ++i) {
    if (whole.parts[i].defined()) continue;
    whole.parts[i] = at::zeros_symint({given.sym_size(0), widths[i]}, given.options());
  }
  return whole;
}

}  // namespace tfp8::layers
