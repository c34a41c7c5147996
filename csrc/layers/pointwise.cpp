// Autograd for the two pointwise steps, rotary (rope) and residual. Each one's backward is its own
// kernel.
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/transforms.h"

namespace tfp8::layers {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Transformer Engine's tables hold each pair's angle twice.
Tensor turn(const Tensor& input, const Tensor& angles, bool interleaved, bool backwards) {
  const Tensor once = interleaved ? angles.slice(2, 0, std::nullopt, 2)
                                  : angles.narrow_symint(2, 0, angles.sym_size(2) / 2);
  const Tensor wide = once.to(at::toOpMathType(input.scalar_type()));
  return ops::rotate(input, wide.cos(), wide.sin(),
                     {.interleaved = interleaved, .per_channel = false, .backward = backwards});
}

struct Rotary : torch::autograd::Function<Rotary> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& angles,
                        bool interleaved) {
    context->save_for_backward({angles});
    context->saved_data["interleaved"] = interleaved;
    return turn(input, angles, interleaved, false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const bool interleaved = context->saved_data["interleaved"].toBool();
    return {turn(grads[0], context->get_saved_variables()[0], interleaved, true), {}, {}};
  }
};

Tensor rotary(const Tensor& input, const Tensor& angles, bool interleaved) {
  TORCH_CHECK_VALUE(angles.dim() == 3 && angles.sym_size(2) % 2 == 0,
                    "rotary angles must have three dimensions and an even width, not shape ",
                    angles.sym_sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(!(angles.requires_grad() && at::GradMode::is_enabled()),
                              "rotary angles with requires_grad=True are not implemented");
  refuse_forward_ad({input, angles});
  return Rotary::apply(input, angles, interleaved);
}

// As transformers gives them, the tables have an entry for each channel that turns.
Tensor turn_by_tables(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved,
                      bool backwards) {
  return ops::rotate(input, cos, sin,
                     {.interleaved = interleaved, .per_channel = true, .backward = backwards});
}

struct RotaryByTables : torch::autograd::Function<RotaryByTables> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& cos,
                        const Tensor& sin, bool interleaved) {
    context->save_for_backward({cos, sin});
    context->saved_data["interleaved"] = interleaved;
    return turn_by_tables(input, cos, sin, interleaved, false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list tables = context->get_saved_variables();
    const bool interleaved = context->saved_data["interleaved"].toBool();
    return {turn_by_tables(grads[0], tables[0], tables[1], interleaved, true), {}, {}, {}};
  }
};

Tensor rotary_by_tables(const Tensor& input, const Tensor& cos, const Tensor& sin,
                        bool interleaved) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !((cos.requires_grad() || sin.requires_grad()) && at::GradMode::is_enabled()),
      "rotary tables with requires_grad=True are not implemented");
  refuse_forward_ad({input, cos, sin});
  return RotaryByTables::apply(input, cos, sin, interleaved);
}

struct Dropped {
  Tensor mask, row_scale;
  double scale;
};

struct AddResidual : torch::autograd::Function<AddResidual> {
  static Tensor forward(AutogradContext* context, const Tensor& branch, const OptionalTensor& skip,
                        const OptionalTensor& bias, const Dropped& dropped) {
    context->save_for_backward({dropped.mask, dropped.row_scale});
    context->saved_data["scale"] = dropped.scale;
    context->saved_data["dtype"] = branch.scalar_type();
    context->saved_data["bias"] = bias.has_value() && bias->requires_grad();
    context->saved_data["skip"] = skip.has_value();
    return ops::add_residual(branch, skip.value_or(Tensor()), bias.value_or(Tensor()), dropped.mask,
                             dropped.scale, dropped.row_scale, skip.value_or(branch).scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    Tensor branch = grads[0];
    if (saved[0].defined() || saved[1].defined()) {
      branch = ops::add_residual(branch, {}, {}, saved[0], context->saved_data["scale"].toDouble(),
                                 saved[1], context->saved_data["dtype"].toScalarType());
    }
    return {branch,
            context->saved_data["skip"].toBool() ? grads[0] : Tensor(),
            context->saved_data["bias"].toBool() ? branch.sum(0) : Tensor(),
            {}};
  }
};

// `sample` says which of `samples` each row belongs to: drop-path drops a sample's rows together.
// `mask` is dropout's, if the caller has drawn it.
Tensor residual(const Tensor& branch, const OptionalTensor& skip, const OptionalTensor& bias,
                double dropout, double drop_path, const OptionalTensor& sample, c10::SymInt samples,
                const OptionalTensor& keep, const OptionalTensor& mask) {
  for (const double rate : {dropout, drop_path}) {
    TORCH_CHECK_VALUE(rate >= 0 && rate <= 1, "a drop rate must be from 0 to 1, not ", rate);
  }
  TORCH_CHECK_VALUE(branch.dim() > 1, "branch must have rows, but has shape ", branch.sym_sizes());
  if (skip) ops::check_shape(*skip, "the skip connection", branch.sym_sizes(), branch.device());
  refuse_forward_ad({branch, skip.value_or(Tensor()), bias.value_or(Tensor())});
  const c10::SymIntArrayRef leading = branch.sym_sizes().slice(0, branch.dim() - 1);
  const Tensor rows = branch.flatten(0, -2);
  const auto draw = [&](c10::SymIntArrayRef shape, double rate) {
    return at::empty_symint(shape, rows.options().dtype(at::kBool)).bernoulli_(1 - rate);
  };
  const auto boost = [](double rate) { return rate < 1 ? 1 / (1 - rate) : 0; };

  Dropped dropped{.mask = {}, .row_scale = {}, .scale = boost(dropout) * boost(drop_path)};
  if (mask) {
    ops::check_shape(*mask, "the dropout mask", branch.sym_sizes(), branch.device());
    TORCH_CHECK_TYPE(mask->scalar_type() == at::kBool, "the dropout mask must be boolean, not ",
                     mask->scalar_type());
    dropped.mask = mask->flatten(0, -2);
  } else if (dropout > 0) {
    dropped.mask = draw(rows.sym_sizes(), dropout);
  }
  Tensor kept = keep.value_or(Tensor());
  if (drop_path > 0) {
    TORCH_CHECK_VALUE(sample.has_value(), "drop_path=", drop_path, " needs each row's sample");
    const Tensor survivors = draw({std::move(samples)}, drop_path).take(*sample);
    kept = kept.defined() ? kept & survivors : survivors;
  }
  if (kept.defined()) dropped.row_scale = kept.expand_symint(leading).flatten().to(at::kFloat);

  OptionalTensor skips;
  if (skip)
    skips = skip->flatten(0, -2).to(at::promote_types(branch.scalar_type(), skip->scalar_type()));
  return AddResidual::apply(rows, skips, bias, dropped).view_symint(branch.sym_sizes());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define_layer<rotary>(library, "rotary(Tensor input, Tensor angles, bool interleaved) -> Tensor");
  define_layer<rotary_by_tables>(
      library,
      "rotary_by_tables(Tensor input, Tensor cos, Tensor sin, bool interleaved) -> Tensor");
  define_layer<residual>(
      library,
      "residual(Tensor branch, Tensor? skip, Tensor? bias, float dropout, float drop_path, "
      "Tensor? sample, SymInt samples, Tensor? keep, Tensor? mask=None) -> Tensor");
}

}  // namespace tfp8::layers
