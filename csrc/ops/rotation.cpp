// rotate (rope): turns pairs of channels of [outer, inner, heads, width] by tables of cosines and
// sines, [outer, inner, entries].
#include "backends/backend.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

Tensor rotate_kernel(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved,
                     bool per_channel, bool backward) {
  check_floating(input, "input");
  const auto broadcasts = [&](int64_t dim) {
    return cos.sym_size(dim) == input.sym_size(dim) || cos.sym_size(dim) == 1;
  };
  TORCH_CHECK_VALUE(input.dim() == 4 && cos.dim() == 3 && broadcasts(0) && broadcasts(1) &&
                        (per_channel ? 1 : 2) * cos.sym_size(2) <= input.sym_size(3),
                    "rotary tables of shape ", cos.sym_sizes(), ", with an entry for each ",
                    per_channel ? "channel" : "pair", ", do not fit an input of shape ",
                    input.sym_sizes());
  TORCH_CHECK_VALUE(!per_channel || cos.sym_size(2) % 2 == 0,
                    "rotary tables must have an even width, not shape ", cos.sym_sizes());
  for (const Tensor& table : {cos, sin}) {
    check_shape(table, "a rotary table", cos.sym_sizes(), input.device());
    check_floating(table, "a rotary table");
  }
  Tensor out = at::empty_symint(input.sym_sizes(), input.options());
  if (out.is_meta() || out.numel() == 0) return out;

  const c10::DeviceGuard guard(input.device());
  backend_for(input.device(), input.scalar_type())
      .rotate(out, input, cos, sin, {interleaved, per_channel, backward});
  return out;
}

}  // namespace

Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, RotaryForm form) {
  static const auto op = find_operator<decltype(rotate_kernel)>("transformer_fp8::rotate");
  return op.call(input, cos, sin, form.interleaved, form.per_channel, form.backward);
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<rotate_kernel>(library,
                        "rotate(Tensor input, Tensor cos, Tensor sin, bool interleaved, "
                        "bool per_channel=False, bool backward=False) -> Tensor");
}

}  // namespace tfp8::ops
