#include "layers/projections.h"

#include <algorithm>

namespace tfp8::layers {
namespace {

using Gradient = Linear::Gradient;

template <class Items, class Test>
bool any_of(const Items& items, Test test) {
  return std::any_of(items.begin(), items.end(), test);
}

bool reads_plain_input(const Projection& projection) {
  return projection.linear.reads_plain_input() ||
         any_of(projection.branches, [](const LowRankBranch& branch) { return branch.needs_down; });
}

bool reads_plain_gradient(const Projection& projection) {
  return projection.linear.reads_plain_gradient() || !projection.branches.empty();
}

bool needs_any_gradient(const Projection& projection) {
  return projection.linear.needs.any() ||
         any_of(projection.branches,
                [](const LowRankBranch& branch) { return branch.needs_down || branch.needs_up; });
}

// The input's cast, in every layout that some projection reads.
CastResult cast_input(const std::vector<Projection>& projections, const SourceTensors& source) {
  const Linear& first = projections[0].linear;
  CastOutputs layouts = first.input_layouts();
  layouts.transposed =
      any_of(projections, [](const Projection& p) { return p.linear.input_layouts().transposed; });
  if (!is_wanted(layouts) && first.plan.recording != Recording::Calibrating) return {};
  CastResult cast = first.cast(kInput, source, layouts);
  for (size_t i = 1; i < projections.size(); ++i) {
    projections[i].linear.note_cast(kInput, source, cast);
  }
  if (!layouts.transposed) cast.transposed = {};
  return cast;
}

Tensor finish(const Factors& factors, const std::vector<LowRankBranch>& branches) {
  Tensor output = factors.multiply();
  for (const LowRankBranch& branch : branches) branch.add_to(output);
  return output;
}

Gradient gradient_from(const Projection& projection, const SourceTensors& source) {
  return projection.linear.gradient(source, !projection.branches.empty());
}

// The gradients of a gate and a value that one read of the activation's input can give together.
// Empty if they have to be cast one by one.
std::vector<Gradient> cast_together(const std::vector<Projection>& projections,
                                    const SourceTensors& source) {
  const Linear& gate = projections[0].linear;
  const Linear& value = projections[1].linear;
  const CastSpec& spec = gate.plan.specs[kGradOutput];
  const CastOutputs layouts = gate.gradient_layouts();
  if (spec.grain != Grain::Tensor || !is_wanted(layouts) || layouts != value.gradient_layouts()) {
    return {};
  }
  auto halves = ops::cast_halves(
      source, spec, {gate.state[kGradOutput].record, value.state[kGradOutput].record}, layouts);
  std::vector<Gradient> both;
  SourceTensors half = source;
  for (size_t i = 0; i < halves.size(); ++i) {
    half.half = i == 0 ? Half::Gate : Half::Value;
    projections[i].linear.note_cast(kGradOutput, half, halves[i]);
    both.push_back({std::move(halves[i]), {}, source.parts[0].sym_size(0)});
  }
  return both;
}

// Hands each projection the gradient of its own output.
class GradientReader {
 public:
  GradientReader(const std::vector<Projection>& projections, const SourceTensors& source)
      : projections_(projections), source_(source) {
    if (projections.size() == 1 || source.producer != Producer::ActivationGrad) return;
    if (any_of(projections, reads_plain_gradient)) {
      halves_ = ops::produce(source).chunk(2, 1);
    } else {
      together_ = cast_together(projections, source);
    }
  }

  std::optional<Gradient> take(size_t index) {
    const Projection& projection = projections_[index];
    if (!needs_any_gradient(projection)) return {};
    if (projections_.size() == 1) return gradient_from(projection, source_);
    if (!together_.empty()) return std::move(together_[index]);
    if (!halves_.empty()) return gradient_from(projection, {{halves_[index]}});
    if (source_.producer == Producer::ActivationGrad) {
      SourceTensors half = source_;
      half.half = index == 0 ? Half::Gate : Half::Value;
      return gradient_from(projection, half);
    }
    if (!source_.parts[index].defined()) return {};
    return gradient_from(projection, {.parts = {source_.parts[index]}, .keep = source_.keep});
  }

 private:
  const std::vector<Projection>& projections_;
  const SourceTensors& source_;
  std::vector<Gradient> together_;
  Tensors halves_;
};

}  // namespace

void ProjectionStep::list_parameters(Slots& slots) {
  for (auto& [linear, branches] : projections) {
    linear.list_parameters(slots);
    for (LowRankBranch& branch : branches) slots.insert(slots.end(), {&branch.down, &branch.up});
  }
}

void ProjectionStep::list_saved(Slots& slots) {
  slots.insert(slots.end(), {&input_transposed.data, &input_transposed.scales});
  list_tensors(input, slots);
  for (auto& [linear, branches] : projections) {
    linear.list_saved(slots);
    for (LowRankBranch& branch : branches) {
      slots.insert(slots.end(), {&branch.down, &branch.up, &branch.mask, &branch.narrow});
    }
  }
}

bool ProjectionStep::find_needs(bool input_needs_grad, Wanted& wanted) {
  for (auto& [linear, branches] : projections) {
    linear.find_needs(input_needs_grad, wanted);
    for (LowRankBranch& branch : branches) {
      branch.needs_down = wanted.any_of_next(1);
      branch.needs_up = wanted.any_of_next(1);
    }
  }
  return any_of(projections, needs_any_gradient);
}

SourceTensors ProjectionStep::forward(const SourceTensors& source, ForwardPass& pass) {
  const Linear& first = projections[0].linear;
  const c10::SymInt tokens = source.parts[0].sym_size(0);
  input_dtype = source.parts[0].scalar_type();
  if (any_of(projections, reads_plain_input)) input = source;

  // From the source even if adapters need it in high precision too, so that an adapter which adds
  // zero changes no bit.
  CastResult cast = cast_input(projections, source);
  input_transposed = std::move(cast.transposed);
  const bool has_branches = any_of(
      projections, [](const Projection& projection) { return !projection.branches.empty(); });
  const Tensor plain_input =
      has_branches || first.plan.forward == Precision::High ? plain(source, first.dtype) : Tensor();

  SourceTensors result{
      .parts = {}, .side_by_side = projections.size() > 1, .keep = pass.keep.between};
  for (Projection& projection : projections) {
    Factors factors = projection.linear.factors(cast.straight, plain_input, tokens);
    for (LowRankBranch& branch : projection.branches) branch.start(plain_input);
    if (pass.may_defer && projections.size() == 1) {
      result.parts.push_back(at::empty_strided_symint(
          {tokens, factors.sizes.cols}, {0, 0}, source.parts[0].options().dtype(factors.dtype)));
      pass.deferred = [factors = std::move(factors), branches = projection.branches] {
        return finish(factors, branches);
      };
    } else {
      result.parts.push_back(finish(factors, projection.branches));
    }
  }
  return result;
}

SourceTensors ProjectionStep::backward(const SourceTensors& grad, const BackwardPass& /*pass*/,
                                       Tensor* out) const {
  if (grad.parts.empty()) return {};
  const Tensor plain_input =
      any_of(projections, reads_plain_input) ? plain(input, projections[0].linear.dtype) : Tensor();
  GradientReader reader(projections, grad);
  Tensor input_grad;
  for (size_t i = 0; i < projections.size(); out += projections[i++].parameter_count()) {
    const std::optional<Gradient> own = reader.take(i);
    if (!own) continue;
    const auto& [linear, branches] = projections[i];
    if (linear.needs.input) linear.add_input_gradient(*own, input_dtype, input_grad);
    if (linear.needs.weight) {
      linear.share_out(linear.weight_gradient(*own, input_transposed, plain_input), out);
    }
    Tensor* next = out + linear.weights.parts.size();
    if (linear.needs.bias) *next = linear.bias_gradient(*own);
    if (linear.bias_dtype) ++next;
    for (const LowRankBranch& branch : branches) {
      branch.backward(own->plain, plain_input, input_grad, next);
      next += 2;
    }
  }
  return input_grad.defined() ? SourceTensors{{std::move(input_grad)}} : SourceTensors{};
}

}  // namespace tfp8::layers
