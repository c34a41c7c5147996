// The layer operators. `layer` takes any list of steps, and the others are lists with a name.
#include "layers/builder.h"
#include "layers/stored.h"
#include "layers/transforms.h"
#include "ops/codec.h"

namespace tfp8::layers {
namespace {

using ops::NormArguments;
using ops::Split;
using GroupName = std::optional<std::string_view>;

ops::ProductArguments product(at::IntArrayRef plan, at::TensorList weight, at::TensorList bias,
                              at::TensorList state, at::TensorList weight_cast,
                              const OptionalTensor& main_grad) {
  return {plan, weight, bias, state, weight_cast, main_grad.value_or(Tensor())};
}

Tensors layer(const Tensor& input, at::IntArrayRef fields, at::ArrayRef<double> numbers,
              at::TensorList tensors, at::TensorList state) {
  LayerBuilder builder(input);
  for (const ops::StepArguments& step : ops::decode_steps(fields, numbers, tensors, state)) {
    const auto add = [&]<class Arguments>(const Arguments& arguments) {
      if constexpr (requires { builder.add(arguments); }) {
        builder.add(arguments);
      } else {
        TORCH_CHECK_VALUE(false, "the steps ", fields, " route tokens, and need expert_layer");
      }
    };
    std::visit(add, step);
  }
  return builder.run({});
}

Tensor linear(const Tensor& input, at::IntArrayRef plan, at::TensorList weight, at::TensorList bias,
              at::TensorList state, at::TensorList weight_cast, const OptionalTensor& main_grad,
              const OptionalTensor& keep, GroupName group, at::IntArrayRef parallel) {
  const auto ranks = ops::decode_parallel(group, parallel);
  return LayerBuilder(input, ranks)
      .add(product(plan, weight, bias, state, weight_cast, main_grad),
           ranks ? ranks->split : Split::None)
      .run(keep)[0];
}

Tensor norm(const Tensor& input, const Tensor& gain, const OptionalTensor& shift, bool centered,
            bool zero_centered, double eps, const OptionalTensor& keep) {
  return LayerBuilder(input)
      .add(NormArguments{gain, shift.value_or(Tensor()), centered, zero_centered, eps})
      .run(keep)[0];
}

Tensors norm_linear(const Tensor& input, const Tensor& gain, const OptionalTensor& shift,
                    bool centered, bool zero_centered, double eps, bool return_norm,
                    at::IntArrayRef plan, at::TensorList weight, at::TensorList bias,
                    at::TensorList state, at::TensorList weight_cast,
                    const OptionalTensor& main_grad, const OptionalTensor& keep, bool return_input,
                    at::IntArrayRef split, GroupName group, at::IntArrayRef parallel) {
  const auto ranks = ops::decode_parallel(group, parallel);
  TORCH_CHECK_VALUE(!ranks || ranks->split != Split::Row,
                    "a norm needs whole rows, so the split after it cannot be ", parallel);
  return LayerBuilder(input, ranks)
      .add(NormArguments{gain, shift.value_or(Tensor()), centered, zero_centered, eps, return_norm,
                         return_input})
      .add(product(plan, weight, bias, state, weight_cast, main_grad),
           ranks ? ranks->split : Split::None)
      .split(split)
      .run(keep);
}

Tensors mlp(const Tensor& input, const Tensor& gain, const OptionalTensor& shift, bool centered,
            bool zero_centered, double eps, bool return_norm, int64_t activation, bool gated,
            at::IntArrayRef plan1, at::TensorList weight1, at::TensorList bias1,
            at::TensorList state1, at::TensorList weight_cast1, const OptionalTensor& main_grad1,
            at::IntArrayRef plan2, at::TensorList weight2, at::TensorList bias2,
            at::TensorList state2, at::TensorList weight_cast2, const OptionalTensor& main_grad2,
            const OptionalTensor& keep, bool return_input, GroupName group,
            at::IntArrayRef parallel) {
  const auto ranks = ops::decode_parallel(group, parallel);
  TORCH_CHECK_VALUE(!ranks || ranks->split == Split::Column,
                    "an MLP is split first by columns, not as ", parallel);
  return LayerBuilder(input, ranks)
      .add(NormArguments{gain, shift.value_or(Tensor()), centered, zero_centered, eps, return_norm,
                         return_input})
      .add(product(plan1, weight1, bias1, state1, weight_cast1, main_grad1), Split::Column)
      .add(ops::ActivationArguments{ops::decode_activation(activation), gated})
      .add(product(plan2, weight2, bias2, state2, weight_cast2, main_grad2), Split::Row)
      .run(keep);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define_layer<layer>(library,
                      "layer(Tensor input, int[] fields, float[] numbers, Tensor[] tensors, "
                      "Tensor(a!)[] state) -> Tensor[]");
  define_layer<linear>(
      library,
      "linear(Tensor input, int[] plan, Tensor[] weight, Tensor[] bias, Tensor(a!)[] state, "
      "Tensor[] weight_cast, Tensor(b!)? main_grad, Tensor? keep=None, "
      "str? group=None, int[] parallel=[]) -> Tensor");
  define_layer<norm>(
      library,
      "norm(Tensor input, Tensor gain, Tensor? shift, bool centered, bool zero_centered, "
      "float eps, Tensor? keep=None) -> Tensor");
  define_layer<norm_linear>(
      library,
      "norm_linear(Tensor input, Tensor gain, Tensor? shift, bool centered, bool zero_centered, "
      "float eps, bool return_norm, "
      "int[] plan, Tensor[] weight, Tensor[] bias, Tensor(a!)[] state, "
      "Tensor[] weight_cast, Tensor(b!)? main_grad, Tensor? keep=None, "
      "bool return_input=False, int[] split=[], str? group=None, int[] parallel=[]) -> Tensor[]");
  define_layer<mlp>(
      library,
      "mlp(Tensor input, Tensor gain, Tensor? shift, bool centered, bool zero_centered, "
      "float eps, bool return_norm, int activation, bool gated, "
      "int[] plan1, Tensor[] weight1, Tensor[] bias1, Tensor(a!)[] state1, "
      "Tensor[] weight_cast1, Tensor(b!)? main_grad1, "
      "int[] plan2, Tensor[] weight2, Tensor[] bias2, Tensor(c!)[] state2, "
      "Tensor[] weight_cast2, Tensor(d!)? main_grad2, Tensor? keep=None, "
      "bool return_input=False, str? group=None, int[] parallel=[]) -> Tensor[]");
  ops::define_composite<dequantize_stored>(
      library, "dequantize_stored(Tensor bytes, Tensor scale_inv) -> Tensor");
}

}  // namespace tfp8::layers
