// A layer is a list of steps, and one node of autograd's graph.
#pragma once

#include <variant>

#include "layers/experts.h"
#include "layers/parallel.h"
#include "layers/projections.h"
#include "layers/routing.h"
#include "layers/steps.h"

namespace tfp8::layers {

using Step = std::variant<NormStep, ProjectionStep, ParallelProjectionStep, ActivationStep,
                          SplitStep, GatherStep, ExpertStep, CombineStep>;

// Takes a matrix. Returns the last step's outputs, and then the extra ones of a norm.
Tensors run_layer(const Tensor& input, std::vector<Step> steps, const Keep& keep);

}  // namespace tfp8::layers
