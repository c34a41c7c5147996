// The step that multiplies by one rank's part of a weight: tensor and sequence parallelism.
//
//                   forward                      backward
//   column          -                            sum the input's gradient
//   row             sum the output               -
//   with `sequence`, where each rank holds some of the tokens outside the pair of products:
//   column          gather the input             gather it again; sum and scatter its gradient
//   row             sum and scatter the output   gather the output's gradient
#pragma once

#include "distributed/collectives.h"
#include "layers/linear.h"

namespace tfp8::layers {

struct ParallelProjectionStep {
  Linear linear;
  distributed::Group group;
  ops::Split split;  // Column or Row
  bool sequence;

  at::ScalarType input_dtype = {};
  // For wgrad. Of a gathered input only this rank's tokens are kept: their straight bytes if those
  // were sent, and otherwise the source.
  Operand input_cast = {};
  SourceTensors input = {};

  void list_parameters(Slots& slots);
  void list_saved(Slots& slots);
  bool find_needs(bool input_needs_grad, Wanted& wanted);
  SourceTensors forward(const SourceTensors& source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;

  bool gathers_input() const { return sequence && split == ops::Split::Column; }
  bool scatters_output() const { return sequence && split == ops::Split::Row; }
};

}  // namespace tfp8::layers
