// The step that multiplies each expert's rows by its own weight, with its own LoRA branches:
// grouped gemms for fprop, dgrad and wgrad.
#pragma once

#include "layers/linear.h"

namespace tfp8::layers {

// As LowRankBranch, with no dropout.
struct ExpertBranch {
  Tensor down, up;  // [experts, rank, in] and [experts, out, rank]
  double scale;

  bool needs_down = false, needs_up = false;
  Tensor narrow = {};
};

struct ExpertStep {
  Linear linear;  // with a stack
  std::vector<ExpertBranch> branches;
  // Where a token has several rows, it takes less room in high precision than they do in FP8. So
  // the backward pass gathers and casts it again.
  bool casts_input_again;

  at::ScalarType input_dtype = {};
  Operand input_transposed = {};
  SourceTensors input = {};

  void list_parameters(Slots& slots);
  void list_saved(Slots& slots);
  bool find_needs(bool input_needs_grad, Wanted& wanted);
  SourceTensors forward(const SourceTensors& source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;

  const ops::Groups& groups() const;
  bool reads_plain_input() const;
  // Sets out[0] and out[1], and adds to `input_grad` if that is defined.
  void differentiate(const ExpertBranch& branch, const Tensor& grad, const Tensor& plain_input,
                     Tensor& input_grad, Tensor* out) const;
};

}  // namespace tfp8::layers
