// cross_entropy_rows: the loss of each row of logits, which its gradient overwrites.
#include <ATen/OpMathType.h>

#include "backends/backend.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

Tensor cross_entropy_kernel(const Tensor& logits, const Tensor& targets,
                            const OptionalTensor& class_weights, const OptionalTensor& factors,
                            int64_t ignore_index, double scale, double cap, double smoothing) {
  check_matrix(logits, "logits");
  check_floating(logits, "logits");
  const at::Device device = logits.device();
  const c10::SymInt rows = logits.sym_size(0);
  const c10::SymInt classes = logits.sym_size(1);
  TORCH_CHECK_VALUE(classes > 0 && classes < INT32_MAX - 16, "there cannot be ", classes,
                    " classes");
  check_shape(targets, "targets", {rows}, device);
  check_dtype(targets, "targets", at::kLong);
  const at::ScalarType wide = at::toOpMathType(logits.scalar_type());
  const auto vector = [&](const OptionalTensor& given, const char* what, const c10::SymInt& size) {
    if (!given) return Tensor();
    check_shape(*given, what, {size}, device);
    check_dtype(*given, what, wide);
    return given->contiguous();
  };
  LossTensors loss{logits,
                   targets.contiguous(),
                   vector(class_weights, "the class weights", classes),
                   vector(factors, "factors", rows),
                   {ignore_index, static_cast<float>(scale), static_cast<float>(cap),
                    static_cast<float>(smoothing)}};
  Tensor losses = at::empty_symint({rows}, logits.options().dtype(wide));
  if (losses.is_meta() || losses.numel() == 0) return losses;

  const c10::DeviceGuard guard(device);
  if (logits.stride(1) != 1 || logits.stride(0) < logits.size(1)) loss.logits = logits.contiguous();
  backend_for(device, logits.scalar_type()).cross_entropy(losses, loss);
  if (factors && !loss.logits.is_same(logits)) logits.copy_(loss.logits);
  return losses;
}

}  // namespace

Tensor cross_entropy_rows(const Tensor& logits, const Tensor& targets, const Tensor& class_weights,
                          const Tensor& factors, const LossForm& form) {
  static const auto op =
      find_operator<decltype(cross_entropy_kernel)>("transformer_fp8::cross_entropy_rows");
  return op.call(logits, targets, optional(class_weights), optional(factors), form.ignore_index,
                 form.scale, form.cap, form.smoothing);
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<cross_entropy_kernel>(
      library,
      "cross_entropy_rows(Tensor(a!) logits, Tensor targets, Tensor? class_weights=None, "
      "Tensor? factors=None, int ignore_index=-100, float scale=1.0, float cap=0.0, "
      "float smoothing=0.0) -> Tensor");
}

}  // namespace tfp8::ops
