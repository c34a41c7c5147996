// combine and dot_rows: from experts' rows back to their tokens. The way there is a producer.
#include <ATen/OpMathType.h>

#include "backends/backend.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

void check_routed(const Tensor& rows, const Tensor& positions) {
  check_matrix(rows, "rows");
  check_floating(rows, "rows");
  check_matrix(positions, "positions");
  check_dtype(positions, "positions", at::kInt);
  check_device(positions, "positions", rows.device());
}

Tensor combine_kernel(const Tensor& rows, const Tensor& positions, const OptionalTensor& weights) {
  check_routed(rows, positions);
  if (weights) {
    check_shape(*weights, "the routing weights", positions.sym_sizes(), rows.device());
    check_dtype(*weights, "the routing weights", at::toOpMathType(rows.scalar_type()));
  }
  Tensor out = at::empty_symint({positions.sym_size(0), rows.sym_size(1)}, rows.options());
  if (out.is_meta() || out.numel() == 0) return out;
  const c10::DeviceGuard guard(rows.device());
  backend_for(rows.device(), rows.scalar_type())
      .combine(out, rows.contiguous(), positions.contiguous(),
               weights ? weights->contiguous() : Tensor());
  return out;
}

Tensor dot_rows_kernel(const Tensor& rows, const Tensor& positions, const Tensor& tokens) {
  check_routed(rows, positions);
  check_shape(tokens, "tokens", {positions.sym_size(0), rows.sym_size(1)}, rows.device());
  check_dtype(tokens, "tokens", rows.scalar_type());
  Tensor out = at::empty_symint(positions.sym_sizes(),
                                rows.options().dtype(at::toOpMathType(rows.scalar_type())));
  if (out.is_meta() || out.numel() == 0) return out;
  const c10::DeviceGuard guard(rows.device());
  backend_for(rows.device(), rows.scalar_type())
      .dot_rows(out, rows.contiguous(), positions.contiguous(), tokens.contiguous());
  return out;
}

}  // namespace

Tensor combine(const Tensor& rows, const Tensor& positions, const Tensor& weights) {
  static const auto op = find_operator<decltype(combine_kernel)>("transformer_fp8::combine");
  return op.call(rows, positions, optional(weights));
}

Tensor dot_rows(const Tensor& rows, const Tensor& positions, const Tensor& tokens) {
  static const auto op = find_operator<decltype(dot_rows_kernel)>("transformer_fp8::dot_rows");
  return op.call(rows, positions, tokens);
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<combine_kernel>(library,
                         "combine(Tensor rows, Tensor positions, Tensor? weights=None) -> Tensor");
  define<dot_rows_kernel>(library,
                          "dot_rows(Tensor rows, Tensor positions, Tensor tokens) -> Tensor");
}

}  // namespace tfp8::ops
