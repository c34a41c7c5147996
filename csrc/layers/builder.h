// Checks each step of a layer against what the steps before it give, and then runs them.
#pragma once

#include "layers/layer.h"

namespace tfp8::layers {

// The input's own, or that of torch.autocast.
at::ScalarType product_dtype(const Tensor& input);
// Whether it can meet `input` in a product.
void check_parameter(const Tensor& parameter, const char* what, const Tensor& input);

// With everything but the weight's shape checked, and no bias yet.
Linear decoded_linear(const ops::ProductArguments& product, const Tensor& input);

class LayerBuilder {
 public:
  explicit LayerBuilder(const Tensor& input,
                        const std::optional<ops::ParallelArguments>& parallel = {});

  LayerBuilder& add(const ops::NormArguments& norm);
  LayerBuilder& add(at::ArrayRef<ops::ProjectionArguments> projections);
  // On one rank, `split` makes no difference.
  LayerBuilder& add(const ops::ProductArguments& product, ops::Split split);
  LayerBuilder& add(const ops::ActivationArguments& activation);
  // No widths, no split.
  LayerBuilder& split(at::IntArrayRef widths);

  // The input may have any leading dimensions, and the outputs have them too. Under sequence
  // parallelism the first one grows or shrinks, and `keep` covers all ranks' tokens.
  Tensors run(const OptionalTensor& keep);

 private:
  bool follows_projections() const;
  // For a parameter that is not split.
  Tensor replicated(const Tensor& parameter) const;
  Keep checked(const Tensor& keep, c10::SymIntArrayRef leading) const;
  Linear checked(const ops::ProductArguments& product) const;
  LowRankBranch checked(const ops::AdapterArguments& adapter, const Linear& linear) const;

  const Tensor& input_;
  c10::SmallVector<c10::SymInt, kMaxParts> widths_;  // of the last step's outputs
  std::vector<Step> steps_;
  std::optional<distributed::Group> group_;
  bool sequence_ = false;
  // Whether the input, and the last step's outputs, hold only this rank's tokens.
  bool own_input_ = false, own_output_ = false;
};

}  // namespace tfp8::layers
