#include "backends/held_product.h"

#include "backends/layout.h"

namespace tfp8 {
namespace {

Operand readable(const Operand& operand) {
  const Tensor& data = operand.data;
  return {has_aligned_rows(data) ? data : packed(data), packed(operand.scales), operand.spec};
}

Fp8Operand view_of(const Operand& operand) {
  return {pointer<uint8_t>(operand.data), operand.spec.format,      operand.spec.grain,
          pointer(operand.scales),        operand.spec.free_scales, operand.data.stride(0)};
}

}  // namespace

HeldProduct::HeldProduct(const KernelBackend& kernels, const Tensor& out,
                         const ProductTensors& product, const Tensor& scratch)
    : left_(readable(product.left)),
      right_(readable(product.right)),
      out_(out),
      accumulate_(product.accumulate) {
  const int64_t rows = out.size(0);
  const int64_t cols = out.size(1);
  const int64_t n = kernels.pads_rows(left_.spec.grain) ? left_.data.size(0) : rows;
  const int64_t m = kernels.pads_columns() ? right_.data.size(0) : padded(cols);
  const bool in_place = n == rows && m == cols && is_packed(out);
  // What is added afterwards must be added before rounding.
  const Dtype out_dtype = dtype_of(out.scalar_type(), "the product");
  const bool late_bias = product.bias.defined() && !kernels.adds_bias(out_dtype);
  const bool widen = out_dtype != Dtype::Float32 && (late_bias || (accumulate_ && !in_place));
  const bool direct = in_place && !widen;
  target_ =
      direct ? out : at::empty({n, m}, out.options().dtype(widen ? at::kFloat : out.scalar_type()));

  if (late_bias) {
    late_bias_ = product.bias;
  } else if (product.bias.defined()) {
    bias_ = packed(m == cols ? product.bias : at::constant_pad_nd(product.bias, {0, m - cols}));
  }
  view_ = {
      .left = view_of(left_),
      .right = view_of(right_),
      .n = n,
      .m = m,
      .k = left_.data.size(1),
      .dtype = widen ? Dtype::Float32 : out_dtype,
      .out = target_.data_ptr(),
      .bias = pointer(bias_),
      .accumulate = accumulate_ && direct,
      .fast_accumulation = product.fast_accumulation,
      .scratch = pointer(scratch),
  };
  staging_ = scratch_beside(out, kernels.product_staging(view_));
  view_.staging = pointer(staging_);
}

void HeldProduct::finish() const {
  const Tensor sums =
      target_.is_same(out_) ? out_ : target_.narrow(0, 0, out_.size(0)).narrow(1, 0, out_.size(1));
  finish_product(out_, sums, late_bias_, accumulate_);
}

}  // namespace tfp8
