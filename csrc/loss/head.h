// The three products (gemms) of a language model's head, fprop, dgrad and wgrad, for one chunk of
// tokens after another.
#pragma once

#include <memory>

#include "backends/operand.h"

namespace tfp8::loss {

// Undefined where no gradient is wanted.
struct Gradients {
  Tensor input;         // in the dtype of the products
  Tensor weight, bias;  // sums over the chunks, in FP32 or wider
};

class Head {
 public:
  virtual ~Head() = default;
  // The caller may overwrite them, and is done with them by the next call.
  virtual Tensor logits(const Tensor& input) = 0;
  // For the latest chunk, whose rows are all that `into.input` has. The `first` sets the weight's
  // gradient, and later ones add to it.
  virtual void backward(const Tensor& grad, const Gradients& into, bool first) = 0;
};

// The dtype of the logits of a high-precision head whose operands are like `input`.
at::ScalarType wide_logits_dtype(const Tensor& input);

// `input` is the largest chunk, and sets the dtype. `bias` may be undefined.
std::unique_ptr<Head> wide_head(const Tensor& input, const Tensor& weight, const Tensor& bias);
std::unique_ptr<Head> fp8_head(const Plan& plan, const Tensor& input, const Tensor& weight,
                               const Tensor& bias, const Gradients& wanted);

}  // namespace tfp8::loss
