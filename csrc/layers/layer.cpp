#include "layers/layer.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "layers/transforms.h"

namespace tfp8::layers {
namespace {

using torch::autograd::AutogradContext;

// Inside it, operators run as they are told, and record nothing.
class BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView below_;
};

// Everything that the backward pass needs.
struct Tape : torch::CustomClassHolder {
  std::vector<Step> steps;
  Keep keep;
  size_t outputs = 0;  // without the extra ones
  // For each of saved(), its place among the tensors that autograd holds, or -1.
  c10::SmallVector<int, 32> places;

  template <class Visit>
  void for_each_step(Visit visit) {
    for (Step& step : steps) std::visit(visit, step);
  }

  Slots parameters() {
    Slots slots;
    for_each_step([&](auto& step) { step.list_parameters(slots); });
    return slots;
  }

  Slots saved() {
    Slots slots = {&keep.input, &keep.between, &keep.output};
    for_each_step([&](auto& step) { step.list_saved(slots); });
    return slots;
  }

  // `test(i)` says whether a gradient is wanted for the input (0) or for parameters()[i - 1].
  void find_needs(c10::function_ref<bool(size_t)> test) {
    Wanted wanted(test);
    bool upstream = wanted.any_of_next(1);
    for_each_step([&](auto& step) { upstream = step.find_needs(upstream, wanted); });
  }

  // For save_for_backward, so that hooks, checkpointing and version checks see them. Each comes
  // once, since a hook may copy what it is given.
  Tensors give_saved() {
    Tensors distinct;
    for (Tensor* slot : saved()) {
      Tensor tensor = std::exchange(*slot, Tensor());
      const auto found = std::find_if(distinct.begin(), distinct.end(),
                                      [&](const Tensor& other) { return other.is_same(tensor); });
      places.push_back(tensor.defined() ? static_cast<int>(found - distinct.begin()) : -1);
      if (tensor.defined() && found == distinct.end()) distinct.push_back(std::move(tensor));
    }
    return distinct;
  }

  void take_saved(const Tensors& distinct) {
    const Slots slots = saved();
    for (size_t i = 0; i < slots.size(); ++i) {
      if (places[i] >= 0) *slots[i] = distinct[places[i]];
    }
  }
};

Tensors run_forward(Tape& tape, const Tensor& input, bool defer, ForwardPass& pass) {
  const BelowAutograd guard;
  SourceTensors source{.parts = {input}, .keep = tape.keep.input};
  for (Step& step : tape.steps) {
    pass.may_defer = defer && &step == &tape.steps.back();
    source = std::visit([&](auto& kind) { return kind.forward(std::move(source), pass); }, step);
  }
  Tensors outputs = source.producer == Producer::Identity ? std::move(source.parts)
                                                          : Tensors{ops::produce(source)};
  tape.outputs = outputs.size();
  outputs.insert(outputs.end(), pass.extras.begin(), pass.extras.end());
  return outputs;
}

// The input's gradient, and then the parameters'.
Tensors run_backward(Tape& tape, at::TensorList grad_outputs) {
  const BelowAutograd guard;
  const BackwardPass pass{tape.keep, grad_outputs.slice(tape.outputs)};
  const at::TensorList given = grad_outputs.slice(0, tape.outputs);
  SourceTensors grad;
  if (std::any_of(given.begin(), given.end(), [](const Tensor& part) { return part.defined(); })) {
    grad = {.parts = given.vec(), .side_by_side = given.size() > 1, .keep = tape.keep.output};
  }

  Tensors result(1 + tape.parameters().size());
  Tensor* out = result.data() + result.size();
  for (size_t i = tape.steps.size(); i-- > 0;) {
    std::visit(
        [&](auto& step) {
          Slots own;
          step.list_parameters(own);
          out -= own.size();
          grad = step.backward(grad, pass, out);
        },
        tape.steps[i]);
  }
  if (grad.parts.empty()) return result;
  result[0] = grad.producer == Producer::Identity ? std::move(grad.parts[0]) : ops::produce(grad);
  return result;
}

struct Call {
  Tape tape;
  bool defer;
  ForwardPass pass;
};

struct Fp8Layer : torch::autograd::Function<Fp8Layer> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs, Call* call) {
    const auto tape = c10::make_intrusive<Tape>(std::move(call->tape));
    Tensors outputs = run_forward(*tape, inputs[0], call->defer, call->pass);
    context->save_for_backward(tape->give_saved());
    context->saved_data["tape"] = c10::IValue::make_capsule(tape);
    context->set_materialize_grads(false);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grad_outputs) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !at::GradMode::is_enabled(),
        "create_graph=True: transformer_fp8 layers have no second derivative");
    Tape tape = static_cast<const Tape&>(*context->saved_data["tape"].toCapsule());
    tape.take_saved(context->get_saved_variables());
    // torch.autograd.grad may ask for fewer gradients than the forward pass prepared for.
    tape.find_needs([&](size_t i) { return context->needs_input_grad(i); });
    Tensors result = run_backward(tape, grad_outputs);
    result.emplace_back();  // for the call
    return result;
  }
};

// Checkpointing stops a recomputation once everything has been saved again, and a node saves only
// when it ends. So under such hooks the last product gets a node of its own, which saves nothing.
struct Fp8Product : torch::autograd::Function<Fp8Product> {
  static Tensor forward(AutogradContext* context, const Tensor& /*placeholder*/, Call* call) {
    context->set_materialize_grads(false);
    const BelowAutograd guard;
    return call->pass.deferred();
  }

  static Tensors backward(AutogradContext* /*context*/, const Tensors& grad_outputs) {
    return {grad_outputs[0], {}};
  }
};

}  // namespace
}  // namespace tfp8::layers

// Compiled autograd keys its cache on a node's saved data, and cannot read a tape. This is the
// first thing that it asks of a node.
template <>
void torch::autograd::CppNode<tfp8::layers::Fp8Layer>::compiled_args(
    torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false,
      "compiled autograd cannot trace a transformer_fp8 layer that ran eagerly. "
      "Run the forward pass under torch.compile too, or turn compiled autograd off");
}

namespace tfp8::layers {

Tensors run_layer(const Tensor& input, std::vector<Step> steps, const Keep& keep) {
  Call call{};
  call.tape.steps = std::move(steps);
  call.tape.keep = call.pass.keep = keep;
  Tensors inputs = {input};
  for (const Tensor* parameter : call.tape.parameters()) inputs.push_back(*parameter);
  refuse_forward_ad(inputs);
  if (at::GradMode::is_enabled()) {
    call.tape.find_needs([&](size_t i) { return inputs[i].requires_grad(); });
    call.defer = at::SavedTensorDefaultHooks::get_hooks().has_value();
  }
  Tensors outputs = Fp8Layer::apply(at::TensorList(inputs), &call);
  if (call.pass.deferred) outputs[0] = Fp8Product::apply(outputs[0], &call);
  return outputs;
}

}  // namespace tfp8::layers
