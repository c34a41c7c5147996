// A layer is a list of steps, and one node of autograd's graph.
#pragma once

#include <variant>

#include "layers/projections.h"
#include "layers/steps.h"

namespace tfp8::layers {

using Step = std::variant<NormStep, ProjectionStep, ActivationStep, SplitStep>;

// Takes a matrix. Returns the last step's outputs, and then the extra ones of a norm. Rows for
// which `keep` is false reach no scale and no gradient.
Tensors run_layer(const Tensor& input, std::vector<Step> steps, const Tensor& keep);

}  // namespace tfp8::layers
