// Sorting tokens into their experts' rows, and the steps that lead there and back. Each of the two
// is the other's backward pass.
#pragma once

#include "layers/step.h"

namespace tfp8::layers {

using ops::Routing;

// `ids` is [tokens, choices], and one outside [0, experts) gets no row. Tokens keep their order
// within a group. No shape depends on the ids. With `on_device` nothing is copied to the host.
Routing route(const Tensor& ids, int64_t experts, bool on_device);
// For `moe_permute`: the positions with no padding. Negative ids and slots beyond `rows` get none.
Tensor sort_slots(const Tensor& ids, const c10::SymInt& rows);
// From positions alone. Its groups are undefined.
Routing routing_of(const Tensor& positions, const c10::SymInt& rows);

struct RoutingStep {
  Tensor positions, slots, tokens;
  Tensor weights;  // [tokens, choices], or undefined

  bool has_weights = weights.defined();
  bool needs_input = false, needs_weights = false;
  Tensor input = {};  // for the weights' gradient

  void list_parameters(Slots& list);
  void list_saved(Slots& list);
  bool find_needs(bool input_needs_grad, Wanted& wanted);

  SourceTensors gathered(const Tensor& by_token) const;
  Tensor combined(const Tensor& by_row) const;
};

// Comes first. The rows are never written: the next cast reads the tokens.
struct GatherStep : RoutingStep {
  SourceTensors forward(const SourceTensors& source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;
};

// Comes last.
struct CombineStep : RoutingStep {
  SourceTensors forward(const SourceTensors& source, ForwardPass& pass);
  SourceTensors backward(const SourceTensors& grad, const BackwardPass& pass, Tensor* out) const;
};

}  // namespace tfp8::layers
