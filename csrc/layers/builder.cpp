#include "layers/builder.h"

#include <ATen/autocast_mode.h>

#include <algorithm>
#include <numeric>

#include "layers/exchanges.h"
#include "ops/codec.h"
#include "ops/operator.h"

namespace tfp8::layers {
namespace {

// Undefined outside torch.autocast.
at::ScalarType autocast_dtype(const Tensor& input) {
  const at::DeviceType device = input.device().type();
  const bool autocast = at::autocast::is_autocast_available(device) &&
                        at::autocast::is_autocast_enabled(device) &&
                        input.scalar_type() != at::kDouble;
  return autocast ? at::autocast::get_autocast_dtype(device) : c10::ScalarType::Undefined;
}

}  // namespace

at::ScalarType product_dtype(const Tensor& input) {
  const at::ScalarType autocast = autocast_dtype(input);
  return autocast == c10::ScalarType::Undefined ? input.scalar_type() : autocast;
}

void check_parameter(const Tensor& parameter, const char* what, const Tensor& input) {
  ops::check_device(parameter, what, input.device());
  ops::check_floating(parameter, what);
  TORCH_CHECK(parameter.scalar_type() == input.scalar_type() ||
                  autocast_dtype(input) != c10::ScalarType::Undefined,
              "input is ", c10::getDtypeNames(input.scalar_type()).first, " but ", what, " is ",
              c10::getDtypeNames(parameter.scalar_type()).first,
              ". Convert one of them, or use torch.autocast");
}

Linear decoded_linear(const ops::ProductArguments& product, const Tensor& input) {
  const auto& [fields, weight, bias, state, weight_cast, main_grad] = product;
  const Plan plan = ops::decode_plan(fields);
  Linear linear{.plan = plan,
                .state = ops::decode_state(state, plan),
                .weights = ops::decode_weights(weight, weight_cast, plan),
                .bias = {},
                .main_grad = main_grad,
                .dtype = product_dtype(input)};
  TORCH_CHECK_VALUE(bias.empty() || bias.size() == weight.size(), weight.size(),
                    " weights cannot share ", bias.size(), " biases");

  for (size_t i = 0; i < weight.size(); ++i) {
    if (linear.weights.store != WeightStore::Frozen) check_parameter(weight[i], "weight", input);
    if (!bias.empty()) check_parameter(bias[i], "bias", input);
  }
  return linear;
}

LayerBuilder::LayerBuilder(const Tensor& input,
                           const std::optional<ops::ParallelArguments>& parallel)
    : input_(input) {
  ops::check_floating(input, "input");
  TORCH_CHECK_VALUE(input.dim() > 0, "input must have at least one dimension, but has shape []");
  widths_.push_back(input.sym_size(-1));
  if (!parallel) return;
  const distributed::Group group = distributed::Group::named(parallel->group);
  TORCH_CHECK_VALUE(group.size == parallel->size && group.rank == parallel->rank,
                    "this layer holds the weights of rank ", parallel->rank, " of ", parallel->size,
                    ", but this process is rank ", group.rank, " of ", group.size,
                    " in its tp_group. Call set_tensor_parallel_group");
  group_ = group;
  sequence_ = parallel->sequence;
  own_input_ = own_output_ = sequence_ && parallel->split != ops::Split::Row;
  if (!sequence_) return;
  TORCH_CHECK_VALUE(input.dim() > 1,
                    "sequence_parallel=True needs an axis of tokens, but input has shape ",
                    input.sym_sizes());
  TORCH_CHECK_VALUE(own_input_ || input.sym_size(0) % group.size == 0,
                    "sequence_parallel=True cannot divide the first axis of shape ",
                    input.sym_sizes(), " among ", group.size, " ranks");
}

Tensor LayerBuilder::replicated(const Tensor& parameter) const {
  const bool partial = group_ && sequence_ && parameter.defined() && parameter.requires_grad();
  return partial ? sum_gradient(parameter, group_->name) : parameter;
}

bool LayerBuilder::follows_projections() const {
  return !steps_.empty() && (std::holds_alternative<ProjectionStep>(steps_.back()) ||
                             std::holds_alternative<ParallelProjectionStep>(steps_.back()));
}

LayerBuilder& LayerBuilder::add(const ops::NormArguments& norm) {
  TORCH_CHECK_VALUE(steps_.empty(), "a norm must be a layer's first step, not step ",
                    steps_.size());
  TORCH_CHECK(norm.gain.dim() == 1 && norm.gain.sym_size(0) == widths_[0], "input has ", widths_[0],
              " features, but the norm's weight has shape ", norm.gain.sym_sizes());
  steps_.emplace_back(NormStep{replicated(norm.gain), replicated(norm.shift), norm.centered,
                               norm.zero_centered, norm.eps, norm.returned, norm.passes_input});
  return *this;
}

Linear LayerBuilder::checked(const ops::ProductArguments& product) const {
  const auto& [fields, weight, bias, state, weight_cast, main_grad] = product;
  const c10::SymInt& width = widths_[0];
  Linear linear = decoded_linear(product, input_);
  for (size_t i = 0; i < weight.size(); ++i) {
    ops::check_matrix(weight[i], "weight");
    TORCH_CHECK(weight[i].sym_size(1) == width, "input has ", width,
                " features, but the weight of shape ", weight[i].sym_sizes(), " takes ",
                weight[i].sym_size(1));
    if (!bias.empty()) ops::check_shape(bias[i], "bias", {weight[i].sym_size(0)}, input_.device());
  }
  if (main_grad.defined()) {
    ops::check_shape(main_grad, "main_grad", {linear.weights.rows(), width}, input_.device());
  }
  if (!bias.empty()) {
    linear.bias = bias.size() == 1 ? bias[0] : at::cat(bias);
    linear.bias_dtype = linear.bias.scalar_type();
  }
  return linear;
}

LowRankBranch LayerBuilder::checked(const ops::AdapterArguments& adapter,
                                    const Linear& linear) const {
  const auto& [down, up, scale, dropout] = adapter;
  ops::check_matrix(down, "an adapter's first matrix");
  const c10::SymInt rank = down.sym_size(0);
  ops::check_shape(down, "an adapter's first matrix", {rank, widths_[0]}, input_.device());
  ops::check_shape(up, "an adapter's second matrix", {linear.weights.rows(), rank},
                   input_.device());
  for (const Tensor& matrix : {down, up}) ops::check_floating(matrix, "an adapter");
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, "a drop rate must be from 0 to 1, not ", dropout);
  return {down, up, scale, dropout};
}

LayerBuilder& LayerBuilder::add(at::ArrayRef<ops::ProjectionArguments> projections) {
  TORCH_CHECK_VALUE(!projections.empty() && widths_.size() == 1, projections.size(),
                    " projections cannot follow a step with ", widths_.size(), " outputs");
  ProjectionStep step;
  step.projections.reserve(projections.size());
  for (const auto& [product, adapters] : projections) {
    Projection& projection = step.projections.emplace_back(Projection{checked(product)});
    TORCH_CHECK_VALUE(ops::can_share_input(product.plan, projections[0].product.plan),
                      "projections that share an input need one plan, not ",
                      projections[0].product.plan, " and ", product.plan);
    for (const ops::AdapterArguments& adapter : adapters) {
      projection.branches.push_back(checked(adapter, projection.linear));
    }
  }
  widths_.clear();
  for (const Projection& added : step.projections) widths_.push_back(added.linear.weights.rows());
  steps_.emplace_back(std::move(step));
  return *this;
}

LayerBuilder& LayerBuilder::add(const ops::ProductArguments& product, ops::Split split) {
  if (!group_) return add(ops::ProjectionArguments{product});
  Linear linear = checked(product);
  widths_ = {linear.weights.rows()};
  if (split != ops::Split::None) {
    own_output_ = sequence_ && split == ops::Split::Row;
    steps_.emplace_back(ParallelProjectionStep{std::move(linear), *group_, split, sequence_});
    return *this;
  }
  Slots parameters;
  linear.list_parameters(parameters);
  for (Tensor* parameter : parameters) *parameter = replicated(*parameter);
  steps_.emplace_back(ProjectionStep{{Projection{std::move(linear)}}});
  return *this;
}

LayerBuilder& LayerBuilder::add(const ops::ActivationArguments& activation) {
  const bool paired = activation.gated && widths_.size() == 2 && widths_[0] == widths_[1];
  TORCH_CHECK_VALUE(follows_projections() && (widths_.size() == 1 || paired),
                    "an activation takes one projection, or if gated two of one width, not widths ",
                    c10::SymIntArrayRef(widths_));
  widths_ = {activation.gated && !paired ? widths_[0] / 2 : widths_[0]};
  steps_.emplace_back(ActivationStep{activation.kind, activation.gated});
  return *this;
}

LayerBuilder& LayerBuilder::split(at::IntArrayRef widths) {
  if (widths.empty()) return *this;
  TORCH_CHECK_VALUE(follows_projections() && widths_.size() == 1 &&
                        widths_[0] == std::accumulate(widths.begin(), widths.end(), int64_t{0}),
                    "outputs of widths ", c10::SymIntArrayRef(widths_), " cannot be split into ",
                    widths);
  widths_.assign(widths.begin(), widths.end());
  steps_.emplace_back(SplitStep{widths.vec()});
  return *this;
}

Keep LayerBuilder::checked(const Tensor& keep, c10::SymIntArrayRef leading) const {
  std::vector<c10::SymInt> shape = leading.vec();
  if (group_ && own_input_) shape[0] *= group_->size;
  ops::check_shape(keep, "keep", shape, input_.device());
  const Tensor all = keep.reshape_symint({keep.sym_numel()});
  if (!group_ || !sequence_) return {all, all, all};
  const c10::SymInt count = all.sym_size(0) / group_->size;
  const Tensor own = all.narrow_symint(0, count * group_->rank, count);
  const bool gathers = std::any_of(steps_.begin(), steps_.end(), [](const Step& step) {
    return std::holds_alternative<ParallelProjectionStep>(step);
  });
  return {own_input_ ? own : all, gathers ? all : own, own_output_ ? own : all};
}

Tensors LayerBuilder::run(const OptionalTensor& keep) {
  TORCH_CHECK_VALUE(!steps_.empty() && !std::holds_alternative<ActivationStep>(steps_.back()),
                    "a layer must end with a norm or with projections, but has ", steps_.size(),
                    " steps and does not");
  const c10::SymIntArrayRef leading = input_.sym_sizes().slice(0, input_.dim() - 1);
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : leading) rows *= size;
  const Keep kept = keep ? checked(*keep, leading) : Keep{};
  if (input_.dim() == 2) return run_layer(input_, std::move(steps_), kept);

  Tensors outputs =
      run_layer(input_.reshape_symint({rows, input_.sym_size(-1)}), std::move(steps_), kept);
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::vector<c10::SymInt> shape = leading.vec();
    // A norm's extra outputs come last, and have the input's tokens.
    if (group_ && own_input_ != own_output_ && i < widths_.size()) {
      shape[0] = own_output_ ? shape[0] / group_->size : shape[0] * group_->size;
    }
    shape.push_back(outputs[i].sym_size(1));
    outputs[i] = outputs[i].view_symint(shape);
  }
  return outputs;
}

}  // namespace tfp8::layers
