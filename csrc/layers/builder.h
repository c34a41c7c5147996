// Checks each step of a layer against what the steps before it give, and then runs them.
#pragma once

#include "layers/layer.h"

namespace tfp8::layers {

class LayerBuilder {
 public:
  explicit LayerBuilder(const Tensor& input);

  LayerBuilder& add(const ops::NormArguments& norm);
  LayerBuilder& add(at::ArrayRef<ops::ProjectionArguments> projections);
  LayerBuilder& add(const ops::ActivationArguments& activation);
  // No widths, no split.
  LayerBuilder& split(at::IntArrayRef widths);

  // The input may have any leading dimensions, and the outputs have them too.
  Tensors run(const OptionalTensor& keep);

 private:
  bool follows_projections() const;
  Linear checked(const ops::ProductArguments& product) const;
  LowRankBranch checked(const ops::AdapterArguments& adapter, const Linear& linear) const;

  const Tensor& input_;
  c10::SmallVector<c10::SymInt, kMaxParts> widths_;  // of the last step's outputs
  std::vector<Step> steps_;
};

}  // namespace tfp8::layers
