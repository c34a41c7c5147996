// The operators of experts. `expert_layer` takes a list of steps, as `layer` does, and a routing.
#include "layers/builder.h"
#include "layers/transforms.h"
#include "ops/codec.h"

namespace tfp8::layers {
namespace {

void check_row_scales(const Plan& plan) {
  const bool all_high = plan.forward == Precision::High && plan.input_grad == Precision::High &&
                        plan.weight_grad == Precision::High;
  const Grain grain = plan.specs[kWeight].grain;
  TORCH_CHECK_VALUE(all_high || grain == Grain::Row,
                    "experts that are not frozen take row scales, not grain ",
                    static_cast<int>(grain));
}

// Checks each step against what the steps before it give, and then runs them.
class ExpertBuilder {
 public:
  ExpertBuilder(const Tensor& input, Routing routing)
      : input_(input), routing_(std::move(routing)) {
    ops::check_matrix(input, "the experts' input");
    ops::check_floating(input, "the experts' input");
    width_ = input.sym_size(1);
  }

  void add(const ops::GatherArguments& gather) {
    TORCH_CHECK_VALUE(steps_.empty(), "a gather must be the first step, not step ", steps_.size());
    TORCH_CHECK_VALUE(input_.sym_size(0) == routing_.positions.sym_size(0), "input has ",
                      input_.sym_size(0), " tokens, but ", routing_.positions.sym_size(0),
                      " were routed");
    steps_.emplace_back(GatherStep{checked(gather.weights)});
  }

  void add(const ops::CombineArguments& combine) {
    TORCH_CHECK_VALUE(steps_.empty() || last_is<ExpertStep>(),
                      "only a product's rows can be combined, and not those of step ",
                      steps_.size());
    steps_.emplace_back(CombineStep{checked(combine.weights)});
  }

  void add(const std::vector<ops::ProjectionArguments>& projections) {
    TORCH_CHECK_VALUE(projections.size() == 1 && !last_is<CombineStep>(), "step ", steps_.size(),
                      " cannot hold ", projections.size(), " projections of experts");
    const bool repeats_tokens = last_is<GatherStep>() && routing_.positions.sym_size(1) > 1;
    ExpertStep step{checked(projections[0].product), {}, repeats_tokens};
    for (const ops::AdapterArguments& adapter : projections[0].adapters) {
      step.branches.push_back(checked(adapter, step.linear));
    }
    width_ = step.linear.outputs();
    steps_.emplace_back(std::move(step));
  }

  void add(const ops::ActivationArguments& activation) {
    TORCH_CHECK_VALUE(last_is<ExpertStep>(), "an activation must follow a product, not step ",
                      steps_.size());
    if (activation.gated) width_ = width_ / 2;
    steps_.emplace_back(ActivationStep{activation.kind, activation.gated});
  }

  static void add(const ops::NormArguments& /*norm*/) {
    TORCH_CHECK_VALUE(false, "experts take no norm as a step");
  }

  Tensor run() {
    TORCH_CHECK_VALUE(!steps_.empty() && !last_is<ActivationStep>(),
                      "experts cannot end after these ", steps_.size(), " steps");
    const Tensor& keep = routing_.keep;
    const bool takes_rows = !std::holds_alternative<GatherStep>(steps_.front());
    TORCH_CHECK_VALUE(!takes_rows || input_.sym_size(0) == keep.sym_size(0), "input has ",
                      input_.sym_size(0), " rows, but the routing has ", keep.sym_size(0));
    const Keep kept{takes_rows ? keep : Tensor(), keep, last_is<ExpertStep>() ? keep : Tensor()};
    return run_layer(input_, std::move(steps_), kept)[0];
  }

 private:
  template <class Kind>
  bool last_is() const {
    return !steps_.empty() && std::holds_alternative<Kind>(steps_.back());
  }

  RoutingStep checked(const Tensor& weights) const {
    if (weights.defined()) {
      ops::check_floating(weights, "the routing weights");
      ops::check_shape(weights, "the routing weights", routing_.positions.sym_sizes(),
                       input_.device());
    }
    return {routing_.positions, routing_.slots, routing_.tokens, weights};
  }

  // The weight is [experts, outputs, inputs], with any strides, or a matrix for each expert.
  Linear checked(const ops::ProductArguments& product) const {
    Linear linear = decoded_linear(product, input_);
    std::vector<Tensor>& parts = linear.weights.parts;
    const Tensor first = parts[0];
    const bool listed = first.dim() == 2;
    TORCH_CHECK_VALUE(listed || (first.dim() == 3 && parts.size() == 1), "experts cannot have ",
                      parts.size(), " weights of shape ", first.sym_sizes());
    const c10::SymInt experts = listed ? c10::SymInt(std::ssize(parts)) : first.sym_size(0);
    const c10::SymInt outputs = first.sym_size(-2);
    TORCH_CHECK(first.sym_size(-1) == width_, "input has ", width_,
                " features, but the experts take ", first.sym_size(-1));
    ops::check_shape(routing_.groups.ends, "the groups' ends", {experts}, input_.device());
    for (const Tensor& part : parts) {
      ops::check_shape(part, "an expert's weight", first.sym_sizes(), input_.device());
    }
    const bool beside = !listed && first.sym_stride(1) == 1 && first.sym_stride(2) > 1;
    const Stack& stack =
        linear.stack.emplace(Stack{routing_.groups, experts, outputs, width_, beside});
    if (linear.weights.store != WeightStore::Frozen) {
      check_row_scales(linear.plan);
      for (Tensor& part : parts) part = stack.matrix_of(listed ? part.unsqueeze(0) : part);
    } else if (listed) {
      Operand& stored = linear.weights.straight;
      for (Tensor* joined : {&stored.data, &stored.scales}) {
        *joined = joined->unflatten_symint(0, {experts, outputs});
      }
    }
    if (!product.bias.empty()) {
      linear.bias = listed ? at::stack(product.bias) : product.bias[0];
      linear.bias_dtype = linear.bias.scalar_type();
      ops::check_shape(linear.bias, "the experts' bias", {experts, outputs}, input_.device());
    }
    return linear;
  }

  ExpertBranch checked(const ops::AdapterArguments& adapter, const Linear& linear) const {
    const auto& [down, up, scale, dropout] = adapter;
    const c10::SymInt experts = routing_.groups.ends.sym_size(0);
    const c10::SymInt rank = up.sym_size(-1);
    ops::check_shape(down, "an adapter's first matrix", {experts, rank, width_}, input_.device());
    ops::check_shape(up, "an adapter's second matrix", {experts, linear.outputs(), rank},
                     input_.device());
    TORCH_CHECK_VALUE(dropout == 0, "experts' adapters take no dropout, not ", dropout);
    return {down, up, scale};
  }

  const Tensor& input_;
  Routing routing_;
  c10::SymInt width_;  // of the last step's output
  std::vector<Step> steps_;
};

Tensor expert_layer(const Tensor& input, at::TensorList routing, at::IntArrayRef fields,
                    at::ArrayRef<double> numbers, at::TensorList tensors, at::TensorList state) {
  ExpertBuilder builder(input, ops::decode_routing(routing));
  for (const ops::StepArguments& step : ops::decode_steps(fields, numbers, tensors, state)) {
    std::visit([&](const auto& arguments) { builder.add(arguments); }, step);
  }
  return builder.run();
}

Tensors route_tokens(const Tensor& ids, int64_t experts, bool on_device) {
  return ops::encode_routing(route(ids, experts, on_device));
}

Tensor sort_tokens(const Tensor& ids, c10::SymInt rows) { return sort_slots(ids, rows); }

Tensor gather_rows(const Tensor& input, const Tensor& positions, c10::SymInt rows) {
  ExpertBuilder builder(input, routing_of(positions, rows));
  builder.add(ops::GatherArguments{});
  return builder.run();
}

Tensor combine_rows(const Tensor& input, const Tensor& positions, const OptionalTensor& weights) {
  ExpertBuilder builder(input, routing_of(positions, input.sym_size(0)));
  builder.add(ops::CombineArguments{weights.value_or(Tensor())});
  return builder.run();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  ops::define_composite<route_tokens>(library,
                                      "route(Tensor ids, int experts, bool on_device) -> Tensor[]");
  ops::define_composite<sort_tokens>(library, "sort_tokens(Tensor ids, SymInt rows) -> Tensor");
  define_layer<expert_layer>(library,
                             "expert_layer(Tensor input, Tensor[] routing, int[] fields, "
                             "float[] numbers, Tensor[] tensors, Tensor(a!)[] state) -> Tensor");
  define_layer<gather_rows>(library,
                            "gather_rows(Tensor input, Tensor positions, SymInt rows) -> Tensor");
  define_layer<combine_rows>(
      library, "combine_rows(Tensor input, Tensor positions, Tensor? weights=None) -> Tensor");
}

}  // namespace tfp8::layers
