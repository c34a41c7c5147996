// The weights of a linear layer that has one for each expert.
//
// The casts see them as one matrix, which is a view of the parameter: [experts * outputs, inputs],
// or [outputs, experts * inputs] where that is stored as [experts, inputs, outputs]. So a scale
// along the joined axis is one expert's, and a scale across it is shared by all.
#pragma once

#include "layers/step.h"

namespace tfp8::layers {

struct Stack {
  ops::Groups groups;
  c10::SymInt experts, outputs, inputs;
  bool beside;  // the second of those layouts

  // From [experts, outputs, inputs], with each expert padded to 16 along the joined axis.
  Tensor matrix_of(const Tensor& weights) const;
  // The inverse, as a view.
  Tensor weights_of(const Tensor& matrix) const;
  // The right operand of a grouped product, from the cast of the matrix or of its transpose.
  Operand operand_of(const Operand& cast, bool transposed) const;

  // The matrix's gradient, from the transposed casts of the output's gradient and of the input.
  Tensor matrix_gradient(const Operand& grad, const Operand& input, at::ScalarType dtype,
                         bool fast) const;
  // [experts, cols], each the sum of an expert's rows.
  Tensor sums(const Tensor& rows) const;
  // Gives each row its expert's line of `lines`, which is [experts, cols].
  Tensor spread(const Tensor& lines, const c10::SymInt& rows) const;
};

}  // namespace tfp8::layers
