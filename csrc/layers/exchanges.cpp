// sum_gradient, and swap_split: the all-to-all of context parallelism.
#include "layers/exchanges.h"

#include <torch/csrc/autograd/custom_function.h>

#include "distributed/collectives.h"
#include "layers/transforms.h"

namespace tfp8::layers {
namespace {

using distributed::Group;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Group saved_group(AutogradContext* context) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !at::GradMode::is_enabled(),
      "create_graph=True: transformer_fp8's collectives have no second derivative");
  return Group::named(context->saved_data["group"].toStringRef());
}

struct SumGradient : torch::autograd::Function<SumGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& parameter,
                        const std::string& group) {
    context->saved_data["group"] = group;
    context->set_materialize_grads(false);
    return parameter.alias();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return {{}, {}};
    return {saved_group(context).sum(grads[0].clone()).wait(), {}};
  }
};

// [own tokens, all heads] to [all tokens, own heads]. `order` gives the place in the sequence of
// each rank's tokens, one rank after another.
Tensor split_by_heads(const Tensor& input, const Tensor& order, int64_t axis, const Group& group) {
  const int64_t heads = input.dim() - 2;
  const Tensor by_rank =
      input.unflatten_symint(heads, {group.size, -1}).movedim({heads, axis}, {0, 1});
  const Tensor received = group.all_to_all(by_rank).wait().flatten(0, 1).movedim(0, axis);
  return at::empty_like(received, at::MemoryFormat::Contiguous).index_copy_(axis, order, received);
}

// The inverse, and so the gradient too.
Tensor split_by_tokens(const Tensor& input, const Tensor& order, int64_t axis, const Group& group) {
  const int64_t heads = input.dim() - 2;
  const Tensor by_rank =
      input.movedim(axis, 0).index_select(0, order).unflatten_symint(0, {group.size, -1});
  return group.all_to_all(by_rank).wait().movedim({0, 1}, {heads, axis}).flatten(heads, heads + 1);
}

struct SwapSplit : torch::autograd::Function<SwapSplit> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& order,
                        int64_t axis, bool by_heads, const std::string& group) {
    context->save_for_backward({order});
    context->saved_data["axis"] = axis;
    context->saved_data["by_heads"] = by_heads;
    context->saved_data["group"] = group;
    const at::AutoDispatchBelowADInplaceOrView below;
    return (by_heads ? split_by_heads : split_by_tokens)(input, order, axis, Group::named(group));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto inverse =
        context->saved_data["by_heads"].toBool() ? split_by_tokens : split_by_heads;
    return {inverse(grads[0], context->get_saved_variables()[0],
                    context->saved_data["axis"].toInt(), saved_group(context)),
            {},
            {},
            {},
            {}};
  }
};

Tensor swap_split(const Tensor& input, const Tensor& order, int64_t axis, bool by_heads,
                  std::string_view group) {
  const int64_t size = Group::named(group).size;
  TORCH_CHECK_VALUE(axis >= 0 && axis < input.dim() - 2, "input of shape ", input.sym_sizes(),
                    " cannot have its tokens on axis ", axis);
  const c10::SymInt divided = input.sym_size(by_heads ? -2 : axis);
  TORCH_CHECK_VALUE(divided % size == 0, divided, by_heads ? " heads" : " tokens",
                    " cannot be divided among ", size, " ranks");
  ops::check_shape(order, "order", {input.sym_size(axis) * (by_heads ? size : 1)}, input.device());
  refuse_forward_ad({input});
  return SwapSplit::apply(input, order, axis, by_heads, std::string(group));
}

}  // namespace

Tensor sum_gradient(const Tensor& parameter, std::string_view group) {
  return SumGradient::apply(parameter, std::string(group));
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define_layer<sum_gradient>(library, "sum_gradient(Tensor(a) parameter, str group) -> Tensor(a)");
  define_layer<swap_split>(
      library,
      "swap_split(Tensor input, Tensor order, int axis, bool by_heads, str group) -> Tensor");
}

}  // namespace tfp8::layers
