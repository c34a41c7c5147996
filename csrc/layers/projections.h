// The step that multiplies: one cast of the input, and a linear layer for each output.
//
// Query, key and value, or gate and up, stay separate products. So each weight keeps its own scale,
// store, delayed state and adapters, and each gradient is cast where it lies.
#pragma once

#include "layers/linear.h"
#include "layers/low_rank.h"

namespace tfp8::layers {

struct Projection {
  Linear linear;
  std::vector<LowRankBranch> branches = {};

  size_t parameter_count() const {
    return linear.weights.parts.size() + (linear.bias_dtype ? 1 : 0) + 2 * branches.size();
  }
};

struct ProjectionStep {
  std::vector<Projection> projections;  // with one recipe

  at::ScalarType input_dtype = {};
  Operand input_transposed = {};
  SourceTensors input = {};  // only if some gradient reads it in high precision

  void list_parameters(Slots& slots);
  void list_saved(Slots& slots);
  bool find_needs(bool input_needs_grad, Wanted& wanted);
  SourceTensors forward(const SourceTensors& source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;
};

}  // namespace tfp8::layers
