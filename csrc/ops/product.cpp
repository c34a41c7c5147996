// product and product_into, the gemm: left[rows, k] * right[cols, k]^T, from padded FP8 operands.
// Fine scales must be powers of two, except the right operand's under `free_scales`.
#include "backends/portable/portable.h"
#include "ops/codec.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

bool can_pair(Grain left, Grain right) {
  if (left == Grain::Tile || right == Grain::Tile)
    return left == Grain::Block || right == Grain::Block;
  return left == right;
}

Operand operand_of(const Tensor& data, const Tensor& scales, int64_t format, int64_t grain,
                   bool free_scales = false) {
  return {
      data,
      scales,
      {.format = decode_format(format), .grain = decode_grain(grain), .free_scales = free_scales}};
}

// The kernels do not need `depth`, since padding is zero. It is there to be counted.
void check_product(const ProductTensors& product, const c10::SymInt& rows, const c10::SymInt& cols,
                   std::optional<c10::SymInt> depth, at::ScalarType dtype, at::Device device) {
  dtype_of(dtype, "the product");
  check_matrix(product.left.data, "the left operand");
  const c10::SymInt k = product.left.data.sym_size(1);
  const CastSpec& left = product.left.spec;
  const CastSpec& right = product.right.spec;
  TORCH_CHECK_VALUE(can_pair(left.grain, right.grain), "scale grain ", static_cast<int>(left.grain),
                    " cannot be multiplied by grain ", static_cast<int>(right.grain));
  TORCH_CHECK_VALUE(k % alignment_of(left.grain) == 0,
                    "operand widths must be padded to a multiple of ", alignment_of(left.grain),
                    ", not ", k);
  check_operand(product.left, "the left operand", rows, k, device);
  check_operand(product.right, "the right operand", cols, k, device);
  if (depth) {
    TORCH_CHECK_VALUE(*depth >= 0 && sym_padded(*depth, left.grain) == k, "depth ", *depth,
                      " does not pad to the operands' width of ", k);
  }
  TORCH_CHECK_VALUE(left.format != Format::E5M2 || right.format != Format::E5M2,
                    "E5M2 cannot be multiplied by E5M2");
  if (product.bias.defined()) {
    check_shape(product.bias, "bias", {cols}, device);
    check_dtype(product.bias, "bias", dtype);
  }
}

void multiply(const Tensor& out, const ProductTensors& product) {
  if (out.is_meta() || out.numel() == 0) return;
  const c10::DeviceGuard guard(out.device());
  if (product.left.data.size(1) == 0) {
    return finish_product(out, at::zeros_like(out), product.bias, product.accumulate);
  }
  const Backend& backend = backend_for(out.device());
  Declined answer = barred_product(backend, product.left.spec.grain);
  if (!answer.declined) answer = backend.product(out, product);
  if (!answer.declined) return;
  if (!answer.warning.empty()) warn_once(answer.warning);
  portable::widened_product(out, product);
}

Tensor product_kernel(const Tensor& left, const Tensor& left_record, int64_t left_format,
                      const Tensor& right, const Tensor& right_record, int64_t right_format,
                      c10::SymInt rows, c10::SymInt cols, const OptionalTensor& bias,
                      at::ScalarType dtype, bool fast_accumulation, int64_t left_grain,
                      int64_t right_grain, std::optional<c10::SymInt> depth, bool free_scales) {
  const ProductTensors product{
      .left = operand_of(left, left_record, left_format, left_grain),
      .right = operand_of(right, right_record, right_format, right_grain, free_scales),
      .bias = bias.value_or(Tensor()),
      .accumulate = false,
      .fast_accumulation = fast_accumulation};
  check_product(product, rows, cols, std::move(depth), dtype, left.device());
  Tensor out = at::empty_symint({std::move(rows), std::move(cols)}, left.options().dtype(dtype));
  multiply(out, product);
  return out;
}

void product_into_kernel(const Tensor& out, const Tensor& left, const Tensor& left_record,
                         int64_t left_format, const Tensor& right, const Tensor& right_record,
                         int64_t right_format, bool accumulate, bool fast_accumulation,
                         int64_t left_grain, int64_t right_grain, std::optional<c10::SymInt> depth,
                         bool free_scales) {
  const ProductTensors product{
      .left = operand_of(left, left_record, left_format, left_grain),
      .right = operand_of(right, right_record, right_format, right_grain, free_scales),
      .bias = {},
      .accumulate = accumulate,
      .fast_accumulation = fast_accumulation};
  check_matrix(out, "out");
  check_product(product, out.sym_size(0), out.sym_size(1), std::move(depth), out.scalar_type(),
                out.device());
  multiply(out, product);
}

}  // namespace

Tensor product(const Operand& left, const Operand& right, ProductSizes sizes, const Tensor& bias,
               at::ScalarType dtype, bool fast_accumulation) {
  static const auto op = find_operator<decltype(product_kernel)>("transformer_fp8::product");
  return op.call(left.data, left.scales, static_cast<int64_t>(left.spec.format), right.data,
                 right.scales, static_cast<int64_t>(right.spec.format), std::move(sizes.rows),
                 std::move(sizes.cols), optional(bias), dtype, fast_accumulation,
                 static_cast<int64_t>(left.spec.grain), static_cast<int64_t>(right.spec.grain),
                 std::move(sizes.depth), right.spec.free_scales);
}

void product_into(const Tensor& out, const Operand& left, const Operand& right, c10::SymInt depth,
                  bool accumulate, bool fast_accumulation) {
  static const auto op =
      find_operator<decltype(product_into_kernel)>("transformer_fp8::product_into");
  op.call(out, left.data, left.scales, static_cast<int64_t>(left.spec.format), right.data,
          right.scales, static_cast<int64_t>(right.spec.format), accumulate, fast_accumulation,
          static_cast<int64_t>(left.spec.grain), static_cast<int64_t>(right.spec.grain),
          std::move(depth), right.spec.free_scales);
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<product_kernel>(
      library,
      "product(Tensor left, Tensor left_record, int left_format, "
      "Tensor right, Tensor right_record, int right_format, "
      "SymInt rows, SymInt cols, Tensor? bias, ScalarType dtype, bool fast_accumulation=False, "
      "int left_grain=0, int right_grain=0, SymInt? depth=None, bool free_scales=False) -> Tensor");
  define<product_into_kernel>(
      library,
      "product_into(Tensor(a!) out, Tensor left, Tensor left_record, int left_format, "
      "Tensor right, Tensor right_record, int right_format, "
      "bool accumulate, bool fast_accumulation=False, "
      "int left_grain=0, int right_grain=0, SymInt? depth=None, bool free_scales=False) -> ()");
}

}  // namespace tfp8::ops
