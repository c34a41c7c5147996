// linear_cross_entropy: its checks, its reduction and its place in autograd.
#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/builder.h"
#include "layers/transforms.h"
#include "loss/chunks.h"

namespace tfp8::loss {
namespace {

using layers::rounded;
using layers::Tensors;
using torch::autograd::AutogradContext;

// What backward needs besides tensors.
struct LossTape : torch::CustomClassHolder {
  Problem problem;
  int64_t reduction = 0;
  std::array<bool, 3> wanted = {};
  std::array<at::ScalarType, 3> dtypes = {};
  // With one loss, backward will only scale its gradients, so forward makes them while it has the
  // logits. Not in FP16, where they would underflow without GradScaler's factor.
  bool made_early = false;
};

// The divisor of a mean.
Tensor total_weight(const Problem& problem, at::ScalarType dtype) {
  const Tensor counted = problem.targets != problem.form.ignore_index;
  if (!problem.class_weights.defined()) return counted.sum().to(dtype);
  const Tensor classes = problem.targets.clamp(0, problem.weight.sym_size(0) - 1);
  return at::where(counted, problem.class_weights.index_select(0, classes), 0).sum();
}

// gradient * factor, rounded once.
Tensor scaled(const Tensor& gradient, const Tensor& factor, at::ScalarType dtype) {
  if (gradient.dim() == 1 || gradient.scalar_type() == at::kDouble) {
    return rounded(gradient * factor, dtype);
  }
  return ops::add_residual(gradient, {}, {}, {}, 1, factor.expand_symint({gradient.sym_size(0)}),
                           dtype);
}

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  // `inputs` are there to be linked: the input, the weight and perhaps the bias.
  static Tensor forward(AutogradContext* context, at::TensorList inputs, LossTape* given) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto tape = c10::make_intrusive<LossTape>(*given);
    const Problem& problem = given->problem;
    const at::ScalarType wide = at::toOpMathType(problem.input.scalar_type());
    const Tensor total = tape->reduction == at::Reduction::Mean
                             ? total_weight(problem, wide)
                             : at::ones({}, inputs[0].options().dtype(wide));
    const Tensor factors = total.reciprocal().expand_symint({problem.input.sym_size(0)});
    const auto [losses, early] =
        by_chunks(problem, factors, tape->made_early ? tape->wanted : std::array<bool, 3>{});

    Problem& kept = tape->problem;
    context->save_for_backward(tape->made_early
                                   ? Tensors{early.input, early.weight, early.bias}
                                   : Tensors{kept.input, kept.weight, kept.bias, kept.targets,
                                             kept.class_weights, factors});
    kept.input = kept.weight = kept.bias = kept.targets = kept.class_weights = Tensor();
    context->saved_data["tape"] = c10::IValue::make_capsule(tape);
    context->saved_data["inputs"] = static_cast<int64_t>(inputs.size());
    return tape->reduction == at::Reduction::None ? losses : losses.sum() / total;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grad_outputs) {
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(),
                                "create_graph=True: linear_cross_entropy has no second derivative");
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto& tape = static_cast<const LossTape&>(*context->saved_data["tape"].toCapsule());
    const Tensor& upstream = grad_outputs[0];
    Tensors results = context->get_saved_variables();
    if (!tape.made_early) {
      Problem problem = tape.problem;
      const auto saved = std::exchange(results, {});
      std::tie(problem.input, problem.weight, problem.bias, problem.targets,
               problem.class_weights) = std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
      const Gradients late = by_chunks(problem, saved.back() * upstream, tape.wanted).gradients;
      results = {late.input, late.weight, late.bias};
    }
    results.resize(context->saved_data["inputs"].toInt());
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined()) continue;
      results[i] = tape.made_early ? scaled(results[i], upstream, tape.dtypes[i])
                                   : rounded(results[i], tape.dtypes[i]);
    }
    results.emplace_back();  // for the tape
    return results;
  }
};

void check_problem(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                   const Tensor& target, const OptionalTensor& class_weights) {
  const at::Device device = input.device();
  ops::check_floating(input, "input");
  ops::check_matrix(weight, "linear_weight");
  TORCH_CHECK_VALUE(
      input.dim() > 0 && input.sym_size(-1) == weight.sym_size(1) && weight.sym_size(0) > 0,
      "input of shape ", input.sym_sizes(), " does not fit linear_weight of shape ",
      weight.sym_sizes());
  ops::check_dtype(target, "target", at::kLong);
  ops::check_shape(target, "target", input.sym_sizes().slice(0, input.dim() - 1), device);
  layers::check_parameter(weight, "linear_weight", input);
  if (bias) {
    ops::check_shape(*bias, "linear_bias", {weight.sym_size(0)}, device);
    layers::check_parameter(*bias, "linear_bias", input);
  }
  if (!class_weights) return;
  ops::check_shape(*class_weights, "weight", {weight.sym_size(0)}, device);
  TORCH_CHECK_VALUE(!class_weights->requires_grad() || !at::GradMode::is_enabled(),
                    "weight, the classes' weights, cannot have requires_grad=True");
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                            const Tensor& target, const OptionalTensor& class_weights,
                            int64_t reduction, int64_t ignore_index, double scale, double cap,
                            double smoothing, at::IntArrayRef plan, int64_t chunk_size,
                            bool opaque) {
  check_problem(input, weight, bias, target, class_weights);
  TORCH_CHECK_VALUE(reduction >= 0 && reduction < at::Reduction::END, "reduction cannot be ",
                    reduction);
  const at::ScalarType dtype = layers::product_dtype(input);
  TORCH_CHECK_TYPE(plan.empty() || dtype != at::kDouble, "an FP8 head cannot take float64");
  Tensors inputs = {rounded(input, dtype).reshape_symint({target.sym_numel(), weight.sym_size(1)}),
                    weight};
  if (bias) inputs.push_back(*bias);
  layers::refuse_forward_ad(inputs);

  LossTape tape;
  tape.problem = {inputs[0],
                  weight,
                  bias.value_or(Tensor()),
                  target.flatten(),
                  rounded(class_weights.value_or(Tensor()), at::toOpMathType(dtype)),
                  {ignore_index, static_cast<float>(scale), static_cast<float>(cap),
                   static_cast<float>(smoothing)},
                  plan.vec(),
                  chunk_size,
                  opaque};
  tape.reduction = reduction;
  tape.made_early = reduction != at::Reduction::None && dtype != at::kHalf;
  for (size_t i = 0; i < inputs.size(); ++i) {
    tape.wanted[i] = at::GradMode::is_enabled() && inputs[i].requires_grad();
    tape.dtypes[i] = inputs[i].scalar_type();
  }
  const Tensor loss = LinearCrossEntropy::apply(at::TensorList(inputs), &tape);
  return reduction == at::Reduction::None ? loss.view_symint(target.sym_sizes()) : loss;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  layers::define_layer<linear_cross_entropy>(
      library,
      "linear_cross_entropy(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "Tensor? class_weights=None, int reduction=1, int ignore_index=-100, float scale=1.0, "
      "float cap=0.0, float smoothing=0.0, int[] plan=[], int chunk_size=0, bool opaque=False) "
      "-> Tensor");
}

}  // namespace tfp8::loss
