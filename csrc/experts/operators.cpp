// grouped_product and grouped_matmul, the grouped gemms. ops.h gives their two forms.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "experts/routes.h"
#include "ops/codec.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

Groups checked_groups(const Tensor& left, const Tensor& right, const Tensor& ends,
                      const OptionalTensor& table) {
  check_matrix(left, "the left operand");
  check_shape(ends, "ends", {ends.sym_numel()}, left.device());
  check_dtype(ends, "ends", at::kInt);
  if (table) {
    check_shape(*table, "table", {2, ends.sym_numel()}, at::kCPU);
    check_dtype(*table, "table", at::kInt);
  }
  TORCH_CHECK_VALUE(
      ends.numel() > 0 && (right.dim() == 2 || (right.dim() == 3 && right.size(0) == ends.numel())),
      ends.numel(), " groups cannot take a right operand of shape ", right.sizes());
  return {ends, table.value_or(Tensor())};
}

bool may_borrow(const Groups& groups, const Tensor& left, const Tensor& right) {
  return !groups.table.defined() && left.numel() > 0 && right.numel() > 0 &&
         groups.ends.numel() <= kMostBorrowedGroups && grouped_product_works(left.device());
}

void check_grouped(const experts::GroupedProduct& grouped) {
  const auto& [left, right, bias, accumulate, fast] = grouped.product;
  const at::Device device = left.data.device();
  const int64_t k = left.data.size(1);
  dtype_of(grouped.dtype, "the product");
  const bool rows = left.spec.grain == Grain::Row && right.spec.grain == Grain::Row;
  const bool tiles = left.spec.grain == Grain::Block && right.spec.grain == Grain::Tile;
  TORCH_CHECK_VALUE(rows || (tiles && grouped.divides_rows()), "experts cannot multiply grain ",
                    static_cast<int>(left.spec.grain), " by grain ",
                    static_cast<int>(right.spec.grain));
  TORCH_CHECK_VALUE(padded(k) == k, "operand widths must be padded to a multiple of 16, not ", k);
  check_operand(left, "the left operand", grouped.rows, k, device);
  if (!grouped.divides_rows()) {
    TORCH_CHECK_VALUE(!bias.defined(), "groups that divide the depth take no bias");
    return check_operand(right, "the right operand", grouped.cols, k, device);
  }
  const int64_t count = right.data.size(0);
  TORCH_CHECK_VALUE(padded(grouped.rows) == grouped.rows,
                    "grouped rows must be a multiple of 16, not ", grouped.rows);
  TORCH_CHECK_VALUE(right.scales.dim() > 1 && right.scales.size(0) == count, count,
                    " experts cannot have scales of shape ", right.scales.sizes());
  check_operand({right.data[0], right.scales[0], right.spec}, "an expert's operand", grouped.cols,
                k, device);
  if (!bias.defined()) return;
  check_shape(bias, "bias", {count, grouped.cols}, device);
  check_dtype(bias, "bias", grouped.dtype);
}

// `depth` is k before padding. It is there to be counted.
Tensor grouped_product_kernel(const Tensor& left, const Tensor& left_scales, const Tensor& right,
                              const Tensor& right_scales, const Tensor& ends,
                              const OptionalTensor& table, c10::SymInt rows, c10::SymInt cols,
                              c10::SymInt /*depth*/, const OptionalTensor& bias,
                              at::ScalarType dtype, bool fast_accumulation, int64_t left_grain,
                              int64_t right_grain, bool free_scales) {
  const experts::GroupedProduct grouped{
      .product = {.left = {left, left_scales, {.grain = decode_grain(left_grain)}},
                  .right = {right,
                            right_scales,
                            {.grain = decode_grain(right_grain), .free_scales = free_scales}},
                  .bias = bias.value_or(Tensor()),
                  .accumulate = false,
                  .fast_accumulation = fast_accumulation},
      .groups = checked_groups(left, right, ends, table),
      .rows = rows.expect_int(),
      .cols = cols.expect_int(),
      .dtype = dtype};
  check_grouped(grouped);
  const c10::DeviceGuard guard(left.device());
  const bool borrows =
      grouped.product.left.spec.grain == Grain::Row && may_borrow(grouped.groups, left, right);
  return borrows ? experts::borrowed_product(grouped) : experts::product_by_slices(grouped);
}

Tensor grouped_matmul_kernel(const Tensor& left, const Tensor& right, const Tensor& ends,
                             const OptionalTensor& table) {
  const Groups groups = checked_groups(left, right, ends, table);
  check_floating(left, "the left operand");
  check_dtype(right, "the right operand", left.scalar_type());
  check_device(right, "the right operand", left.device());
  TORCH_CHECK_VALUE(right.size(-1) == left.size(1), "shapes ", left.sizes(), " and ", right.sizes(),
                    " must end alike");
  const c10::DeviceGuard guard(left.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool borrows = left.scalar_type() == at::kBFloat16 && may_borrow(groups, left, right);
  return borrows ? experts::borrowed_matmul(left, right, ends)
                 : experts::matmul_by_slices(left, right, groups);
}

// A meta kernel could not tell which of two devices the result is on, so Python gives the fake one.
template <auto kernel>
void define_grouped(torch::Library& library, const char* schema) {
  const std::string name = name_in(schema);
  library.def(schema, {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(kernel)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                             torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace

Tensor grouped_product(const Operand& left, const Operand& right, const Groups& groups,
                       ProductSizes sizes, const Tensor& bias, at::ScalarType dtype,
                       bool fast_accumulation) {
  static const auto op =
      find_operator<decltype(grouped_product_kernel)>("transformer_fp8::grouped_product");
  TORCH_CHECK_VALUE(left.spec.format == Format::E4M3 && right.spec.format == Format::E4M3,
                    "experts multiply only E4M3");
  return op.call(left.data, left.scales, right.data, right.scales, groups.ends,
                 optional(groups.table), std::move(sizes.rows), std::move(sizes.cols),
                 std::move(sizes.depth), optional(bias), dtype, fast_accumulation,
                 static_cast<int64_t>(left.spec.grain), static_cast<int64_t>(right.spec.grain),
                 right.spec.free_scales);
}

Tensor grouped_matmul(const Tensor& left, const Tensor& right, const Groups& groups) {
  static const auto op =
      find_operator<decltype(grouped_matmul_kernel)>("transformer_fp8::grouped_matmul");
  return op.call(left, right, groups.ends, optional(groups.table));
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  library.set_python_module("transformer_fp8._core.routing");
  define_grouped<grouped_product_kernel>(
      library,
      "grouped_product(Tensor left, Tensor left_scales, Tensor right, Tensor right_scales, "
      "Tensor ends, Tensor? table, SymInt rows, SymInt cols, SymInt depth, Tensor? bias, "
      "ScalarType dtype, bool fast_accumulation=False, int left_grain=1, int right_grain=1, "
      "bool free_scales=False) -> Tensor");
  define_grouped<grouped_matmul_kernel>(
      library, "grouped_matmul(Tensor left, Tensor right, Tensor ends, Tensor? table) -> Tensor");
}

}  // namespace tfp8::ops
