// PyTorch's grouped products, which are CUTLASS kernels on sm_90. They give BF16, add no bias, and
// want every stride to be a multiple of 16 bytes.
#include "backends/layout.h"
#include "experts/routes.h"

namespace tfp8::experts {
namespace {

constexpr int64_t kBf16Alignment = 8;

Tensor as_e4m3(const Tensor& bytes) {
  const bool in_place = has_aligned_rows(bytes) && bytes.stride(0) % kOperandAlignment == 0;
  return (in_place ? bytes : packed(bytes)).view(at::kFloat8_e4m3fn);
}

// Contiguous, and padded with zeros along the axes from `first` on.
Tensor aligned(const Tensor& tensor, int64_t first) {
  std::vector<int64_t> pads;
  for (int64_t axis = tensor.dim() - 1; axis >= first; --axis) {
    pads.insert(pads.end(), {0, round_up(tensor.size(axis), kBf16Alignment) - tensor.size(axis)});
  }
  const bool whole = std::all_of(pads.begin(), pads.end(), [](int64_t pad) { return pad == 0; });
  return packed(whole ? tensor : at::constant_pad_nd(tensor, pads));
}

Tensor corner(const Tensor& result, int64_t rows, int64_t cols) {
  return result.narrow(-2, 0, rows).narrow(-1, 0, cols);
}

}  // namespace

Tensor experts_of_rows(const Tensor& ends, const c10::SymInt& rows) {
  return at::searchsorted(ends.slice(0, 0, -1), at::arange(rows, ends.options()),
                          /*out_int32=*/true, /*right=*/true);
}

Tensor borrowed_product(const GroupedProduct& grouped) {
  const auto& [left, right, bias, accumulate, fast] = grouped.product;
  const Tensor ends = grouped.groups.ends.contiguous();
  // Where the groups divide k, each wants scales of its own.
  const auto scales_of = [&](const Operand& operand) {
    return packed(grouped.divides_rows() ? operand.scales : operand.scales.repeat({ends.size(0)}));
  };
  const Tensor sums =
      at::_scaled_grouped_mm(as_e4m3(left.data), as_e4m3(right.data).transpose(-2, -1),
                             scales_of(left), scales_of(right), ends, {}, {}, at::kBFloat16, fast);
  Tensor out = corner(sums, grouped.rows, grouped.cols).to(grouped.dtype).contiguous();
  if (bias.defined()) out.add_(bias.index_select(0, experts_of_rows(ends, grouped.rows)));
  return out;
}

Tensor borrowed_matmul(const Tensor& left, const Tensor& right, const Tensor& ends) {
  const Tensor sums =
      right.dim() == 3
          ? at::_grouped_mm(aligned(left, 1), aligned(right, 1).transpose(1, 2), ends.contiguous())
          : at::_grouped_mm(aligned(left.t(), 1).t(), aligned(right.t(), 1), ends.contiguous());
  return corner(sums, left.size(0), right.size(-2)).contiguous();
}

}  // namespace tfp8::experts
