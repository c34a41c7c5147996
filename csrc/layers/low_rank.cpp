#include "layers/low_rank.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/matmul.h"

namespace tfp8::layers {
namespace {

using ops::multiplied;
using ops::widens;

// Selective checkpointing keeps an operator's output, and hands it out again when it recomputes.
bool outputs_may_be_kept() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 &&
         at::SavedTensorDefaultHooks::get_hooks().has_value();
}

// In place, so that the wide matrix is read and written once.
void add_product(const Tensor& sum, const Tensor& left, const Tensor& right, double scale) {
  if (widens(left)) {
    sum.add_(left.to(at::kFloat).mm(right.to(at::kFloat)), scale);
  } else if (sum.scalar_type() == left.scalar_type()) {
    sum.addmm_(left, right, 1, scale);
  } else {
    sum.add_(left.mm(right), scale);
  }
}

}  // namespace

void LowRankBranch::start(const Tensor& input) {
  Tensor kept = input;
  // As nn.Dropout draws it, so that a seed gives PEFT's masks.
  if (dropout > 0) std::tie(kept, mask) = at::native_dropout(input, dropout, /*train=*/true);
  narrow = multiplied(kept, rounded(down, input.scalar_type()).t());
}

void LowRankBranch::add_to(Tensor& output) const {
  const Tensor wide = rounded(up, narrow.scalar_type()).t();
  if (!outputs_may_be_kept()) return add_product(output, narrow, wide, scale);
  if (widens(narrow) || output.scalar_type() != narrow.scalar_type()) {
    const Tensor term = narrow.to(at::kFloat).mm(wide.to(at::kFloat));
    output = output.add(term, scale).to(output.scalar_type());
  } else {
    output = output.addmm(narrow, wide, 1, scale);
  }
}

void LowRankBranch::backward(const Tensor& grad, const Tensor& input, const Tensor& input_grad,
                             Tensor* out) const {
  const at::ScalarType dtype = grad.scalar_type();
  if (needs_up) out[1] = multiplied(grad.t(), narrow).mul_(scale);
  if (!needs_down && !input_grad.defined()) return;

  // Dropout's factor joins the scale here, where the matrix is small.
  const double factor = dropout < 1 ? scale / (1 - dropout) : 0;
  const Tensor narrow_grad = multiplied(grad, rounded(up, dtype)).mul_(factor);
  if (needs_down) out[0] = multiplied(narrow_grad.t(), mask.defined() ? input * mask : input);
  if (!input_grad.defined()) return;
  if (mask.defined()) {
    input_grad.addcmul_(multiplied(narrow_grad, rounded(down, dtype)), mask);
  } else {
    add_product(input_grad, narrow_grad, rounded(down, dtype), 1);
  }
}

}  // namespace tfp8::layers
