#include "layers/routing.h"

#include <ATen/OpMathType.h>

#include "ops/operator.h"

namespace tfp8::layers {
namespace {

Tensor checked_slots(const Tensor& ids, const c10::SymInt& rows) {
  ops::check_matrix(ids, "the experts' ids");
  TORCH_CHECK_TYPE(at::isIntegralType(ids.scalar_type(), /*includeBool=*/false),
                   "the experts' ids must be integers, not ", ids.scalar_type());
  TORCH_CHECK_VALUE(rows >= 0 && rows <= INT32_MAX && ids.sym_numel() <= INT32_MAX,
                    "experts take from 0 to ", INT32_MAX, " rows, not ", rows);
  return rounded(ids.flatten(), at::kLong);
}

// Ids outside [0, none) become `none`, and so come last. Returns the ids, and their slots.
std::tuple<Tensor, Tensor> sorted(const Tensor& slots, int64_t none) {
  const Tensor keys = slots.masked_fill(slots < 0, none).clamp_max(none).to(at::kInt);
  return keys.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
}

Tensor positions_of(const Tensor& rows, const Tensor& order, const Tensor& ids) {
  return rows.scatter(0, order, rows).view_symint(ids.sym_sizes());
}

Tensor widened(const Tensor& weights, const Tensor& values) {
  return rounded(weights, at::toOpMathType(values.scalar_type()));
}

}  // namespace

Routing route(const Tensor& ids, int64_t experts, bool on_device) {
  constexpr int64_t kStep = kOperandAlignment;
  TORCH_CHECK_VALUE(experts > 0, "there must be at least one expert, not ", experts);
  // PyTorch's product can hang on an empty group, and leaves rows after the last one unwritten.
  const c10::SymInt padding =
      on_device ? c10::SymInt(kStep * experts) : ids.sym_numel().min(experts) * (kStep - 1);
  const c10::SymInt rows = sym_padded(ids.sym_numel() + padding, Grain::Row);
  const auto [keys, order] = sorted(checked_slots(ids, rows), experts);

  const Tensor firsts =
      at::searchsorted(keys, at::arange(experts + 1, keys.options()), /*out_int32=*/true);
  const Tensor counts = firsts.slice(0, 1) - firsts.slice(0, 0, -1);
  const Tensor sizes = (counts + (kStep - 1)).bitwise_and(-kStep);
  const Tensor ends = (on_device ? sizes.clamp_min(kStep) : sizes).cumsum(0, at::kInt);
  // How far the padding before a group moves it.
  const Tensor shifts = at::constant_pad_nd(ends, {1, 0}) - firsts;
  const Tensor row = at::arange(keys.sym_size(0), keys.options()) + shifts.index_select(0, keys);

  Routing routing =
      routing_of(positions_of(row.masked_fill(keys == experts, -1), order, ids), rows);
  if (on_device) {
    routing.groups.ends =
        ends.masked_fill(at::arange(experts, ends.options()) == experts - 1, rows);
  } else {
    const Tensor table = at::stack({ends, counts});
    routing.groups = {ends, table.is_cpu() ? table : table.cpu()};
  }
  return routing;
}

Tensor sort_slots(const Tensor& ids, const c10::SymInt& rows) {
  const auto [keys, order] = sorted(checked_slots(ids, rows), INT32_MAX);
  const Tensor row = at::arange(keys.sym_size(0), keys.options());
  return positions_of(row.masked_fill((keys == INT32_MAX) | (row >= rows), -1), order, ids);
}

Routing routing_of(const Tensor& positions, const c10::SymInt& rows) {
  ops::check_matrix(positions, "positions");
  ops::check_dtype(positions, "positions", at::kInt);
  // Slots with no row all write to a spare one.
  const Tensor flat = positions.flatten().to(at::kLong);
  const Tensor targets = flat.masked_fill(flat < 0, rows).clamp_max(rows);
  const Tensor slots = at::full_symint({rows + 1}, -1, positions.options())
                           .scatter(0, targets, at::arange(flat.sym_size(0), positions.options()))
                           .narrow_symint(0, 0, rows);
  const Tensor tokens = slots.div(positions.sym_size(1).max(1), "floor");
  return {positions, slots.clamp_min(0), tokens, slots >= 0, {}};
}

void RoutingStep::list_parameters(Slots& list) {
  if (has_weights) list.push_back(&weights);
}

void RoutingStep::list_saved(Slots& list) {
  list.insert(list.end(), {&positions, &slots, &tokens, &weights, &input});
}

bool RoutingStep::find_needs(bool input_needs_grad, Wanted& wanted) {
  needs_input = input_needs_grad;
  needs_weights = wanted.any_of_next(has_weights ? 1 : 0);
  return needs_input || needs_weights;
}

SourceTensors RoutingStep::gathered(const Tensor& by_token) const {
  SourceTensors source{.parts = {by_token}, .producer = Producer::Gather, .aux = tokens};
  if (has_weights && weights.sym_numel() > 0) {
    source.gain = widened(weights, by_token).reshape({-1}).index_select(0, slots);
  }
  return source;
}

Tensor RoutingStep::combined(const Tensor& by_row) const {
  return ops::combine(by_row, positions, widened(weights, by_row));
}

SourceTensors GatherStep::forward(const SourceTensors& source, ForwardPass& /*pass*/) {
  if (needs_weights) input = source.parts[0];
  return gathered(source.parts[0]);
}

SourceTensors GatherStep::backward(const SourceTensors& grad, const BackwardPass& /*pass*/,
                                   Tensor* out) const {
  if (grad.parts.empty()) return {};
  const Tensor& rows = grad.parts[0];
  if (needs_weights) out[0] = ops::dot_rows(rows, positions, input);
  return needs_input ? SourceTensors{{combined(rows)}} : SourceTensors{};
}

SourceTensors CombineStep::forward(const SourceTensors& source, ForwardPass& /*pass*/) {
  if (needs_weights) input = source.parts[0];
  return {{combined(source.parts[0])}};
}

SourceTensors CombineStep::backward(const SourceTensors& grad, const BackwardPass& /*pass*/,
                                    Tensor* out) const {
  if (grad.parts.empty()) return {};
  if (needs_weights) out[0] = ops::dot_rows(input, positions, grad.parts[0]);
  return needs_input ? gathered(grad.parts[0]) : SourceTensors{};
}

}  // namespace tfp8::layers
