// transpose_bytes: a weight that arrives in FP8, in the layout that dgrad needs.
#include "backends/backend.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

Tensor transpose_bytes_kernel(const Tensor& bytes) {
  check_matrix(bytes, "bytes");
  check_dtype(bytes, "bytes", at::kByte);
  Tensor out = at::empty_symint(
      {sym_padded(bytes.sym_size(1), Grain::Tensor), sym_padded(bytes.sym_size(0), Grain::Tensor)},
      bytes.options());
  if (out.is_meta() || out.numel() == 0) return out;
  const c10::DeviceGuard guard(bytes.device());
  backend_for(bytes.device()).transpose(out, bytes);
  return out;
}

}  // namespace

Tensor transpose_bytes(const Tensor& bytes) {
  static const auto op =
      find_operator<decltype(transpose_bytes_kernel)>("transformer_fp8::transpose_bytes");
  return op.call(bytes);
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<transpose_bytes_kernel>(library, "transpose_bytes(Tensor bytes) -> Tensor");
}

}  // namespace tfp8::ops
