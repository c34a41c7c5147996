// The steps that lie between products: a norm, an activation, and a split of the output.
#pragma once

#include "layers/step.h"

namespace tfp8::layers {

// Comes first. Its extra outputs are its own result in high precision, if `returned`, and then its
// input, if `passes_input`. A skip connection that starts from the latter has its gradient added
// inside the norm's backward kernel.
struct NormStep {
  Tensor gain, shift;  // the shift may be undefined
  bool centered, zero_centered;
  double eps;
  bool returned = false, passes_input = false;

  bool has_shift = shift.defined();
  bool needs_grad = false;
  Tensor input = {}, stats = {};

  void list_parameters(Slots& slots);
  void list_saved(Slots& slots);
  bool find_needs(bool input_needs_grad, Wanted& wanted);
  SourceTensors forward(SourceTensors source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;
};

// Gated, it takes the gate and the value side by side: as one part, or as two.
struct ActivationStep {
  Activation kind;
  bool gated;

  bool needs_grad = false;
  Tensors input = {};

  void list_parameters(Slots& /*slots*/) {}
  void list_saved(Slots& slots);
  bool find_needs(bool input_needs_grad, Wanted& wanted);
  SourceTensors forward(SourceTensors source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;
};

// Comes last, and makes an output of each range of columns. Their gradients are then cast where
// they lie, and never joined.
struct SplitStep {
  std::vector<int64_t> widths;

  void list_parameters(Slots& /*slots*/) {}
  void list_saved(Slots& /*slots*/) {}
  static bool find_needs(bool input_needs_grad, Wanted& /*wanted*/) { return input_needs_grad; }
  SourceTensors forward(SourceTensors source, ForwardPass& pass) const;
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;
};

}  // namespace tfp8::layers
