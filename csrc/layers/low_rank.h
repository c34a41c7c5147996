// A LoRA adapter beside a product: scale * dropout(x) * down^T * up^T is added to its output. The
// adapter's own products round as under autocast, to the dtype of the activations.
#pragma once

#include "layers/step.h"

namespace tfp8::layers {

struct LowRankBranch {
  Tensor down, up;  // [rank, in] and [out, rank]: PEFT's A and B
  double scale, dropout;

  bool needs_down = false, needs_up = false;
  Tensor mask = {}, narrow = {};  // `narrow` is dropout(x) * down^T

  // Everything that the backward pass reads exists after `start`.
  void start(const Tensor& input);
  void add_to(Tensor& output) const;

  // Sets out[0] and out[1], and adds to `input_grad` if that is defined. `input` is read only for
  // `needs_down`.
  void backward(const Tensor& grad, const Tensor& input, const Tensor& input_grad,
                Tensor* out) const;
};

}  // namespace tfp8::layers
