// Collectives that autograd sees.
#pragma once

#include "backends/operand.h"

namespace tfp8::layers {

// For a parameter that every rank holds whole but applies to its own tokens or heads. It returns
// the same values, and sums their gradient over the group.
Tensor sum_gradient(const Tensor& parameter, std::string_view group);

}  // namespace tfp8::layers
