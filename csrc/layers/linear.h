// The one linear routine. Every layer, fused or not, multiplies through it. Its three products
// (gemms) give the output (fprop), the input's gradient (dgrad) and the weight's (wgrad).
#pragma once

#include "layers/stack.h"
#include "layers/step.h"
#include "ops/arguments.h"

namespace tfp8::layers {

using ops::Weights;
using ops::WeightStore;

struct Needs {
  bool input, weight, bias;

  bool any() const { return input || weight || bias; }
};

// The two sides of fprop: in FP8 if the plan says so, and otherwise plain.
struct Factors {
  Operand input, weight;
  Tensor plain_input, plain_weight;
  Tensor bias;
  ops::ProductSizes sizes;
  at::ScalarType dtype;
  Precision precision;
  std::optional<Stack> stack;

  Tensor multiply() const;
};

struct Linear {
  Plan plan;
  ops::ProductState state;
  Weights weights;
  Tensor bias;
  Tensor main_grad;      // if defined, receives the weight gradient
  at::ScalarType dtype;  // of the output

  std::optional<at::ScalarType> bias_dtype = {};  // if there is a bias
  Needs needs = {};
  // The FP8 weight is not kept for backward: that would defeat FSDP's resharding. It is cast again
  // at this record's scale.
  Tensor weight_record = {};
  // For experts. The weight is then the stack's matrix, or if frozen [experts, outputs, inputs],
  // and the bias is [experts, outputs].
  std::optional<Stack> stack = {};

  c10::SymInt outputs() const { return stack ? stack->outputs : weights.rows(); }
  c10::SymInt inputs() const { return stack ? stack->inputs : weights.cols(); }

  // As for a step.
  void list_parameters(Slots& slots);
  void list_saved(Slots& slots);
  void find_needs(bool input_needs_grad, Wanted& wanted);

  // Which layouts of the input's cast, and of the output gradient's, the products read.
  CastOutputs input_layouts() const;
  CastOutputs gradient_layouts() const;
  bool reads_plain_input() const { return needs.weight && !is_fp8(plan.weight_grad); }
  bool reads_plain_gradient() const;

  CastResult cast(Role role, const SourceTensors& source, CastOutputs outputs) const;
  // Enters a cast that was made for several layers in this one's delayed state and tally.
  void note_cast(Role role, const SourceTensors& source, const CastResult& cast) const;

  // Casts the weight. `plain_input` is read only if fprop is not in FP8.
  Factors factors(const Operand& input, const Tensor& plain_input, const c10::SymInt& tokens);

  // `cast` and `plain` are the output's gradient, each where it is wanted.
  struct Gradient {
    CastResult cast;
    Tensor plain;
    c10::SymInt tokens;
  };
  Gradient gradient(const SourceTensors& source, bool also_plain) const;
  // Adds to `sum`, or sets it if it is undefined.
  void add_input_gradient(const Gradient& grad, at::ScalarType input_dtype, Tensor& sum) const;
  // Undefined if it went into `main_grad`.
  Tensor weight_gradient(const Gradient& grad, const Operand& input_transposed,
                         const Tensor& plain_input) const;
  // Gives each part of the weight its rows of that gradient.
  void share_out(const Tensor& weight_grad, Tensor* out) const;
  Tensor bias_gradient(const Gradient& grad) const;
};

inline bool is_wanted(const CastOutputs& outputs) { return outputs.straight || outputs.transposed; }

}  // namespace tfp8::layers
