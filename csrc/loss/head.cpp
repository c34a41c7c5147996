#include "loss/head.h"

#include "layers/linear.h"
#include "ops/matmul.h"
#include "ops/selection.h"

namespace tfp8::loss {
namespace {

using layers::rounded;

// Of the weight, where a product needs a copy of it or of its gradient.
constexpr int64_t kSliceElements = int64_t{1} << 21;

// From 16-bit operands straight into an FP32 sum.
void add_mixed_product(Tensor sum, const Tensor& left, const Tensor& right, bool first) {
  at::addmm_out(sum, sum, left, right, at::kFloat, /*beta=*/first ? 0 : 1);
}

// Some releases of PyTorch refuse an FP32 addend. The sums are exact in FP32, and not in BF16.
std::string probe_mixed_product(c10::Device device) {
  const Tensor exact = at::arange(32 * 24, at::kDouble).remainder(97).view({32, 24});
  const Tensor operand = exact.to(device, at::kBFloat16);
  const Tensor sum = at::full({24, 24}, NAN, operand.options().dtype(at::kFloat));
  for (const bool first : {true, false}) add_mixed_product(sum, operand.t(), operand, first);
  return sum.cpu().to(at::kDouble).equal(2 * exact.t().mm(exact)) ? "" : "its sums are wrong";
}

// Meta tensors stand for a card's.
bool has_mixed_product(c10::Device device) {
  if (device.is_meta()) return true;
  return ops::is_card(device) && ops::passes(ops::Borrowed::Mixed, probe_mixed_product, device);
}

class WideHead final : public Head {
 public:
  WideHead(const Tensor& input, const Tensor& weight, const Tensor& bias)
      : dtype_(wide_logits_dtype(input)),
        weight_(rounded(weight, input.scalar_type())),
        bias_(rounded(rounded(bias, input.scalar_type()), dtype_)),
        // Aligned rows, for the products and the loss alike, even with an odd vocabulary.
        logits_(at::empty({input.size(0), padded(weight.size(0))}, input.options().dtype(dtype_))),
        slice_(weight.size(0)) {
    if (input.element_size() == 2 && !has_mixed_product(input.device())) {
      slice_ = padded(ceil_div(kSliceElements, std::max<int64_t>(weight.size(1), 1)));
    }
  }

  Tensor logits(const Tensor& input) override {
    input_ = rounded(input, dtype_);
    Tensor all = logits_.narrow(0, 0, input.size(0)).narrow(1, 0, weight_.size(0));
    for (int64_t word = 0; word < weight_.size(0); word += slice_) {
      Tensor part = all.slice(1, word, word + slice_);
      if (bias_.defined()) {
        at::addmm_out(part, bias_.slice(0, word, word + slice_), input_, weight_from(word).t());
      } else {
        at::mm_out(part, input_, weight_from(word).t());
      }
    }
    return all;
  }

  void backward(const Tensor& grad, const Gradients& into, bool first) override {
    if (into.input.defined()) input_gradient(grad, into.input);
    for (int64_t word = 0; into.weight.defined() && word < weight_.size(0); word += slice_) {
      add_product(into.weight.slice(0, word, word + slice_), grad.slice(1, word, word + slice_).t(),
                  input_, first);
    }
  }

 private:
  static void add_product(const Tensor& sum, const Tensor& left, const Tensor& right, bool first) {
    // On meta tensors this takes any dtypes, and torch 2.11 cannot run the mixed product.
    if (left.scalar_type() == sum.scalar_type() || sum.is_meta()) {
      sum.addmm_(left, right, /*beta=*/first ? 0 : 1);
    } else if (has_mixed_product(sum.device())) {
      add_mixed_product(sum, left, right, first);
    } else {
      first ? sum.copy_(left.mm(right)) : sum.add_(left.mm(right));
    }
  }

  Tensor weight_from(int64_t word) const {
    return rounded(weight_.slice(0, word, word + slice_), dtype_);
  }

  void input_gradient(const Tensor& grad, Tensor out) const {
    if (weight_.scalar_type() == dtype_) {
      at::mm_out(out, grad, weight_);
      return;
    }
    const Tensor sum = at::empty(out.sizes(), grad.options());
    for (int64_t word = 0; word < weight_.size(0); word += slice_) {
      add_product(sum, grad.slice(1, word, word + slice_), weight_from(word), word == 0);
    }
    out.copy_(sum);
  }

  at::ScalarType dtype_;
  Tensor weight_, bias_, logits_, input_;
  int64_t slice_;
};

// The one linear routine, with a weight that is cast once for all chunks.
class Fp8Head final : public Head {
 public:
  Fp8Head(const Plan& plan, const Tensor& input, const Tensor& weight, const Tensor& bias,
          const Gradients& wanted)
      : linear_{.plan = plan,
                .state = {},
                .weights = {{weight}, layers::WeightStore::Plain, {}, {}},
                .bias = {},
                .main_grad = wanted.weight,
                .dtype = input.scalar_type(),
                .needs = {wanted.input.defined(), wanted.weight.defined(), false}},
        bias_(bias) {
    CastResult cast = linear_.cast(kWeight, {{weight}}, {true, linear_.needs.input});
    linear_.weights = {{weight},
                       layers::WeightStore::Cached,
                       std::move(cast.straight),
                       std::move(cast.transposed)};
  }

  Tensor logits(const Tensor& input) override {
    input_ = input;
    const CastOutputs layouts = linear_.input_layouts();
    if (layers::is_wanted(layouts)) cast_ = linear_.cast(kInput, {{input}}, layouts);
    linear_.bias = bias_;
    return linear_.factors(cast_.straight, input, input.size(0)).multiply();
  }

  void backward(const Tensor& grad, const Gradients& into, bool first) override {
    const layers::Linear::Gradient cast = linear_.gradient({{grad}}, /*also_plain=*/false);
    if (into.input.defined()) {
      Tensor rows;
      linear_.add_input_gradient(cast, into.input.scalar_type(), rows);
      into.input.copy_(rows);
    }
    linear_.plan.overwrite_main_grad = first;
    if (into.weight.defined()) linear_.weight_gradient(cast, cast_.transposed, input_);
  }

 private:
  layers::Linear linear_;
  Tensor bias_, input_;
  CastResult cast_;
};

}  // namespace

at::ScalarType wide_logits_dtype(const Tensor& input) {
  return ops::widens(input) && !ops::is_card(input.device()) ? at::kFloat : input.scalar_type();
}

std::unique_ptr<Head> wide_head(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  return std::make_unique<WideHead>(input, weight, bias);
}

std::unique_ptr<Head> fp8_head(const Plan& plan, const Tensor& input, const Tensor& weight,
                               const Tensor& bias, const Gradients& wanted) {
  return std::make_unique<Fp8Head>(plan, input, weight, bias, wanted);
}

}  // namespace tfp8::loss
