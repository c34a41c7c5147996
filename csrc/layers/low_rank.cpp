#include "layers/low_rank.h"

namespace tfp8::layers {
namespace {

// Most CPUs multiply 16-bit matrices many times slower than they widen them.
bool widens(const Tensor& tensor) { return tensor.is_cpu() && tensor.element_size() == 2; }

Tensor multiplied(const Tensor& left, const Tensor& right) {
  if (!widens(left)) return left.mm(right);
  return left.to(at::kFloat).mm(right.to(at::kFloat)).to(left.scalar_type());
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

void LowRankBranch::add_to(const Tensor& output) const {
  add_product(output, narrow, rounded(up, narrow.scalar_type()).t(), scale);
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
