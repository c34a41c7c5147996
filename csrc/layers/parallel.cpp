#include "layers/parallel.h"

#include "layers/stored.h"

namespace tfp8::layers {
namespace {

using distributed::Group;
using distributed::Pending;
using ops::Split;

// Casts this rank's tokens at the scale that a cast of all ranks' tokens would have, so that their
// bytes can be joined. The bytes have no rows of padding.
CastResult cast_for_gather(const Linear& linear, Role role, const SourceTensors& source,
                           const Group& group, bool with_sums) {
  const CastSpec& spec = linear.plan.specs[role];
  const Tensor measured = ops::cast(source, {.format = spec.format}, {}, false, {}).straight.scales;
  // The stored record goes along, since nothing else makes the ranks agree on theirs.
  const Tensor& stored = linear.state[role].record;
  const Tensor agreed = group.max(stored.defined() ? at::cat({measured, stored}) : measured).wait();
  const Tensor agreed_stored =
      stored.defined() ? agreed.narrow(0, kRecordSize, kRecordSize) : Tensor();
  const SourceTensors amax{{agreed.narrow(0, kAmax, 1).view({1, 1})}};
  const Tensor record = ops::cast(amax, spec, agreed_stored, false, {}).straight.scales;

  CastOutputs outputs{.straight = true};
  if (with_sums) outputs.sums = at::kFloat;
  CastResult cast = ops::cast_again(source, spec.format, record, outputs);
  cast.straight = {cast.straight.data, record, spec};
  linear.note_cast(role, source, cast);
  cast.straight.data = cast.straight.data.narrow_symint(0, 0, source.parts[0].sym_size(0));
  return cast;
}

Operand straight_from(const Tensor& bytes, const Operand& like) {
  return {padded_to(bytes, kOperandAlignment, kOperandAlignment), like.scales, like.spec};
}

Operand transposed_from(const Tensor& bytes, const Operand& like) {
  return {ops::transpose_bytes(bytes), like.scales, like.spec};
}

// Finer scales run along the tokens in one layout or the other, so those bytes cannot be joined.
bool has_one_scale(const Linear& linear, Role role) {
  return linear.plan.specs[role].grain == Grain::Tensor;
}

// What fprop reads: one or the other.
struct Input {
  Operand cast;
  Tensor plain;
};

Input cast_input(const Linear& linear, const SourceTensors& source, CastOutputs layouts,
                 Operand& transposed) {
  Input input;
  if (is_wanted(linear.input_layouts()) || linear.plan.recording == Recording::Calibrating) {
    CastResult cast = linear.cast(kInput, source, layouts);
    input.cast = std::move(cast.straight);
    if (layouts.transposed) transposed = std::move(cast.transposed);
  }
  if (!layouts.straight) input.plain = plain(source, linear.dtype);
  return input;
}

Input own_input(ParallelProjectionStep& step, const SourceTensors& source) {
  if (step.linear.reads_plain_input()) step.input = source;
  return cast_input(step.linear, source, step.linear.input_layouts(), step.input_cast);
}

Input gathered_input(ParallelProjectionStep& step, const SourceTensors& source) {
  const Linear& linear = step.linear;
  const CastOutputs layouts = linear.input_layouts();
  if (layouts.straight && has_one_scale(linear, kInput)) {
    const Operand own = cast_for_gather(linear, kInput, source, step.group, false).straight;
    if (layouts.transposed) step.input_cast = own;
    if (linear.reads_plain_input()) step.input = source;
    return {straight_from(step.group.gather(own.data).wait(), own), {}};
  }
  if (linear.needs.weight) step.input = source;
  const SourceTensors whole{{step.group.gather(plain(source, linear.dtype)).wait()}};
  Input input = cast_input(linear, whole, {.straight = layouts.straight}, step.input_cast);
  if (layouts.transposed && has_one_scale(linear, kInput)) {
    step.input_cast.scales = input.cast.scales;
  }
  return input;
}

// Begins to gather what wgrad reads.
Pending gather_again(const ParallelProjectionStep& step) {
  const Tensor& bytes = step.input_cast.data;
  return step.group.gather(bytes.defined() ? bytes : plain(step.input, step.linear.dtype));
}

Tensor weight_gradient(const ParallelProjectionStep& step, const Linear::Gradient& grad,
                       const Tensor& gathered) {
  const Linear& linear = step.linear;
  if (linear.reads_plain_input()) {
    return linear.weight_gradient(grad, {},
                                  gathered.defined() ? gathered : plain(step.input, linear.dtype));
  }
  if (!gathered.defined()) return linear.weight_gradient(grad, step.input_cast, {});
  if (step.input_cast.data.defined()) {
    return linear.weight_gradient(grad, transposed_from(gathered, step.input_cast), {});
  }
  const CastSpec& spec = linear.plan.specs[kInput];
  const CastOutputs outputs{.transposed = true};
  const CastResult cast =
      has_one_scale(linear, kInput)
          ? ops::cast_again({{gathered}}, spec.format, step.input_cast.scales, outputs)
          : ops::cast_blocks({{gathered}}, spec, outputs);
  return linear.weight_gradient(grad, cast.transposed, {});
}

Linear::Gradient gathered_gradient(const Linear& linear, const SourceTensors& source,
                                   const Group& group) {
  if (linear.reads_plain_gradient() || !has_one_scale(linear, kGradOutput)) {
    return linear.gradient({{group.gather(plain(source, linear.dtype)).wait()}}, false);
  }
  const CastOutputs layouts = linear.gradient_layouts();
  const CastResult own =
      cast_for_gather(linear, kGradOutput, source, group, layouts.sums.has_value());
  const Tensor bytes = group.gather(own.straight.data).wait();
  const Pending sums = layouts.sums ? group.sum(own.sums) : Pending();
  Linear::Gradient grad{.cast = {}, .plain = {}, .tokens = bytes.sym_size(0)};
  if (layouts.straight) grad.cast.straight = straight_from(bytes, own.straight);
  if (layouts.transposed) grad.cast.transposed = transposed_from(bytes, own.straight);
  if (layouts.sums) grad.cast.sums = rounded(sums.wait(), *layouts.sums);
  return grad;
}

Pending combine(const Tensor& partial, const Group& group, bool sequence) {
  return sequence ? group.sum_and_scatter(partial) : group.sum(partial);
}

}  // namespace

void ParallelProjectionStep::list_parameters(Slots& slots) { linear.list_parameters(slots); }

void ParallelProjectionStep::list_saved(Slots& slots) {
  slots.insert(slots.end(), {&input_cast.data, &input_cast.scales});
  list_tensors(input, slots);
  linear.list_saved(slots);
}

bool ParallelProjectionStep::find_needs(bool input_needs_grad, Wanted& wanted) {
  linear.find_needs(input_needs_grad, wanted);
  return linear.needs.any();
}

SourceTensors ParallelProjectionStep::forward(const SourceTensors& source, ForwardPass& pass) {
  input_dtype = source.parts[0].scalar_type();
  const c10::SymInt tokens = source.parts[0].sym_size(0) * (gathers_input() ? group.size : 1);
  const Input read = gathers_input() ? gathered_input(*this, source) : own_input(*this, source);
  // The bias must enter the sum once.
  if (split == Split::Row && group.rank != 0) linear.bias = Tensor();
  Factors factors = linear.factors(read.cast, read.plain, tokens);

  const at::TensorOptions options = source.parts[0].options().dtype(factors.dtype);
  const c10::SymInt cols = factors.sizes.cols;
  auto finish = [factors = std::move(factors), group = group, split = split, sequence = sequence] {
    const Tensor product = factors.multiply();
    return split == Split::Row ? combine(product, group, sequence).wait() : product;
  };
  if (!pass.may_defer)
    return {.parts = {finish()},
            .keep = split == Split::Row ? pass.keep.output : pass.keep.between};
  pass.deferred = std::move(finish);
  const c10::SymInt rows = scatters_output() ? tokens / group.size : tokens;
  return {{at::empty_strided_symint({rows, cols}, {0, 0}, options)}};
}

// Each collective runs beside a product: the gather beside dgrad, and the sum beside wgrad.
SourceTensors ParallelProjectionStep::backward(const SourceTensors& grad,
                                               const BackwardPass& /*pass*/, Tensor* out) const {
  const Needs& needs = linear.needs;
  if (grad.parts.empty() || !needs.any()) return {};
  const Pending gathered = gathers_input() && needs.weight ? gather_again(*this) : Pending();
  const Linear::Gradient own =
      scatters_output() ? gathered_gradient(linear, grad, group) : linear.gradient(grad, false);

  Tensor input_grad;
  if (needs.input) linear.add_input_gradient(own, input_dtype, input_grad);
  const bool partial = needs.input && split == Split::Column;
  const Pending combined = partial ? combine(input_grad, group, sequence) : Pending();

  if (needs.weight) linear.share_out(weight_gradient(*this, own, gathered.wait()), out);
  if (needs.bias) out[linear.weights.parts.size()] = linear.bias_gradient(own);
  if (!needs.input) return {};
  return {{partial ? combined.wait() : std::move(input_grad)}};
}

}  // namespace tfp8::layers
