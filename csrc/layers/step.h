// What the steps of a layer have in common. Each step is a struct with these members:
//
//   list_parameters(Slots&)    the tensors that it can give a gradient, in a fixed order
//   list_saved(Slots&)         the tensors that its backward pass may read
//   find_needs(bool, Wanted&)  notes which gradients are wanted, its input's and its parameters'
//   forward(source, pass)      which also lets go of what no wanted gradient depends on
//   backward(source, pass, parameter_gradients)
//
// A Source passes between steps, both ways. So a norm or an activation writes nothing: it describes
// itself, and is computed inside the next cast.
#pragma once

#include <functional>

#include "ops/ops.h"

namespace tfp8::layers {

using Slots = c10::SmallVector<Tensor*, 32>;
using Tensors = std::vector<Tensor>;

// Whether each of a layer's parameters needs its gradient, in order.
class Wanted {
 public:
  explicit Wanted(c10::function_ref<bool(size_t)> test) : test_(test) {}

  bool any_of_next(size_t count) {
    bool found = false;
    for (; count > 0; --count) found = test_(next_++) || found;
    return found;
  }

 private:
  c10::function_ref<bool(size_t)> test_;
  size_t next_ = 0;
};

// Rows that are false reach no scale and no gradient. The three differ only under sequence
// parallelism, where a rank has all the rows between two products and its own outside them.
struct Keep {
  Tensor input, between, output;
};

struct ForwardPass {
  Keep keep;
  Tensors extras;  // outputs that follow those of the last step
  // If `may_defer`, the step may leave its product here, and return a placeholder.
  bool may_defer = false;
  std::function<Tensor()> deferred;
};

struct BackwardPass {
  Keep keep;
  at::TensorList extras;  // their gradients
};

inline void list_tensors(SourceTensors& source, Slots& slots) {
  if (source.parts.empty()) return;
  for (Tensor& part : source.parts) slots.push_back(&part);
  slots.insert(slots.end(), {&source.aux, &source.gain, &source.shift, &source.keep});
}

// Tensor::to would return its argument, which no operator below autograd may do.
inline Tensor rounded(const Tensor& tensor, at::ScalarType dtype) {
  return !tensor.defined() || tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// A source in high precision.
inline Tensor plain(const SourceTensors& source, at::ScalarType dtype) {
  const bool as_is =
      source.producer == Producer::Identity && source.parts.size() == 1 && !source.keep.defined();
  return rounded(as_is ? source.parts[0] : ops::produce(source), dtype);
}

}  // namespace tfp8::layers
