// norm_stats and norm_backward. The forward arithmetic is a cast's producer.
#include <ATen/OpMathType.h>

#include "backends/backend.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

at::TensorOptions wide_options(const Tensor& input) {
  check_matrix(input, "a norm's input");
  check_floating(input, "a norm's input");
  return input.options().dtype(at::toOpMathType(input.scalar_type()));
}

Tensor norm_stats_kernel(const Tensor& input, bool centered, double eps) {
  const at::TensorOptions options = wide_options(input);
  if (input.is_meta()) return at::empty_symint({input.sym_size(0), 2}, options);
  const c10::DeviceGuard guard(input.device());
  return backend_for(input.device(), input.scalar_type()).norm_stats(input, centered, eps);
}

std::tuple<Tensor, Tensor> norm_backward_kernel(const Tensor& grad, const Tensor& input,
                                                const Tensor& stats, const Tensor& gain,
                                                bool centered, bool zero_centered,
                                                const OptionalTensor& skip) {
  const at::TensorOptions options = wide_options(input);
  check_shape(grad, "the norm's gradient", input.sym_sizes(), input.device());
  check_dtype(grad, "the norm's gradient", input.scalar_type());
  check_shape(stats, "the norm's statistics", {input.sym_size(0), 2}, input.device());
  check_dtype(stats, "the norm's statistics", at::toOpMathType(input.scalar_type()));
  check_shape(gain, "the norm's weight", {input.sym_size(1)}, input.device());
  if (skip) {
    check_shape(*skip, "the skip gradient", input.sym_sizes(), input.device());
    check_dtype(*skip, "the skip gradient", input.scalar_type());
  }
  if (input.is_meta()) {
    return {at::empty_symint(input.sym_sizes(), input.options()),
            at::empty_symint({2, input.sym_size(1)}, options)};
  }
  const c10::DeviceGuard guard(input.device());
  return backend_for(input.device(), input.scalar_type())
      .norm_backward({grad, input, stats, gain, skip.value_or(Tensor()), centered, zero_centered});
}

}  // namespace

Tensor norm_stats(const Tensor& input, bool centered, double eps) {
  static const auto op = find_operator<decltype(norm_stats_kernel)>("transformer_fp8::norm_stats");
  return op.call(input, centered, eps);
}

std::tuple<Tensor, Tensor> norm_backward(const Tensor& grad, const Tensor& input,
                                         const Tensor& stats, const Tensor& gain, bool centered,
                                         bool zero_centered, const Tensor& skip) {
  static const auto op =
      find_operator<decltype(norm_backward_kernel)>("transformer_fp8::norm_backward");
  return op.call(grad, input, stats, gain, centered, zero_centered, optional(skip));
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<norm_stats_kernel>(library,
                            "norm_stats(Tensor input, bool centered, float eps) -> Tensor");
  define<norm_backward_kernel>(
      library,
      "norm_backward(Tensor grad, Tensor input, Tensor stats, Tensor gain, "
      "bool centered, bool zero_centered, Tensor? skip=None) -> (Tensor, Tensor)");
}

}  // namespace tfp8::ops
