#include "layers/stored.h"

#include "ops/operator.h"
#include "ops/ops.h"

namespace tfp8::layers {
namespace {

bool scales_fit_matrix(Grain grain, const Tensor& bytes, const Tensor& scales) {
  const c10::SymInt down = sym_ceil_div(bytes.sym_size(-2), grain == Grain::Tile ? kBlockSide : 1);
  const c10::SymInt across =
      grain == Grain::Row
          ? c10::SymInt(1)
          : sym_ceil_div(bytes.sym_size(-1), grain == Grain::Micro ? kMicroWidth : kBlockSide);
  return scales.sym_size(-2) == down && scales.sym_size(-1) == across;
}

bool scales_fit(Grain grain, const Tensor& bytes, const Tensor& scales) {
  if (grain == Grain::Tensor) return bytes.dim() == 2 && scales.dim() < 2;
  if (scales.dim() != bytes.dim() || scales.scalar_type() != grid_dtype(grain)) return false;
  if (bytes.dim() == 3) {
    return (grain == Grain::Row || grain == Grain::Tile) &&
           scales.sym_size(0) == bytes.sym_size(0) && scales_fit_matrix(grain, bytes, scales);
  }
  return scales_fit_matrix(grain, bytes, scales);
}

// From [rows, blocks] to tiles of 512 bytes. A row's four exponents move as one word.
Tensor micro_grid(const Tensor& exponents) {
  const Tensor words = padded_to(exponents, kBlockSide, kQuarters).contiguous().view(at::kInt);
  const Tensor tiles = words.unflatten(0, {-1, 4, 32}).permute({0, 3, 2, 1});
  return tiles.clone(at::MemoryFormat::Contiguous).flatten(2).view(at::kByte);
}

// As a ScaleGrid.
Tensor laid_out(const Tensor& scales, Grain grain) {
  switch (grain) {
    case Grain::Tensor:
      return scales;
    case Grain::Row:
      return padded_to(scales, kOperandAlignment, 1).select(-1, 0);
    case Grain::Block:
      return padded_to(scales, kOperandAlignment, 1).t();
    case Grain::Tile:
      return padded_to(scales, 1, 4);
    case Grain::Micro:
      break;
  }
  return micro_grid(scales);
}

void check_bytes(const Tensor& bytes) {
  if (bytes.dim() != 3) ops::check_matrix(bytes, "a stored weight");
}

// Padded. Experts are transposed as one matrix, in which they then lie side by side.
Tensor transposed_bytes(const Tensor& bytes) {
  if (bytes.dim() == 2) return ops::transpose_bytes(bytes);
  const Tensor stack = padded_to(bytes, kOperandAlignment, 1);
  return ops::transpose_bytes(stack.flatten(0, 1))
      .unflatten_symint(1, stack.sym_sizes().slice(0, 2))
      .transpose(0, 1);
}

Tensor dequantize_experts(const Tensor& bytes, const Tensor& scale_inv) {
  const bool by_rows = scales_fit(Grain::Row, bytes, scale_inv);
  TORCH_CHECK_VALUE(by_rows || scales_fit(Grain::Tile, bytes, scale_inv), "experts of shape ",
                    bytes.sym_sizes(), " cannot have scales of shape ", scale_inv.sym_sizes());
  const Tensor stack = padded_to(bytes, by_rows ? 1 : kBlockSide, 1);
  return dequantize_stored(stack.flatten(0, 1), scale_inv.flatten(0, 1))
      .unflatten_symint(0, stack.sym_sizes().slice(0, 2))
      .narrow_symint(1, 0, bytes.sym_size(1));
}

}  // namespace

Tensor padded_to(const Tensor& matrix, int64_t row_step, int64_t col_step) {
  const auto missing = [&](int64_t dim, int64_t step) {
    return sym_ceil_div(matrix.sym_size(dim), step) * step - matrix.sym_size(dim);
  };
  const c10::SymInt rows = missing(-2, row_step);
  const c10::SymInt cols = missing(-1, col_step);
  return rows == 0 && cols == 0 ? matrix : at::constant_pad_nd_symint(matrix, {0, cols, 0, rows});
}

Operand stored_operand(const Operand& stored) {
  const auto& [bytes, scales, spec] = stored;
  check_bytes(bytes);
  TORCH_CHECK_VALUE(scales_fit(spec.grain, bytes, scales), "a stored weight of shape ",
                    bytes.sym_sizes(), " cannot have ", scales.scalar_type(), " scales of shape ",
                    scales.sym_sizes(), " for grain ", static_cast<int>(spec.grain));
  Tensor data = bytes.scalar_type() == at::kChar ? bytes.view(at::kByte) : bytes;
  if (data.sym_stride(-2) == 1 && data.sym_stride(-1) > 1) data = transposed_bytes(data.mT());
  const int64_t alignment = alignment_of(spec.grain);
  return {padded_to(data, alignment, alignment), laid_out(scales, spec.grain), spec};
}

Operand transposed_operand(const Operand& stored) {
  const auto& [bytes, scales, spec] = stored;
  if (spec.grain != Grain::Row) {
    return stored_operand({bytes.mT(), spec.grain == Grain::Tile ? scales.mT() : scales, spec});
  }
  const Tensor flipped = bytes.mT();
  const Tensor ones = at::ones_symint(flipped.slice(-1, 0, 1).sym_sizes(), scales.options());
  return stored_operand({flipped, ones, {spec.format, Grain::Row}});
}

SourceTensors times_row_scales(const Tensor& grad, const Operand& stored) {
  // A norm whose mean is 0 and whose inverse deviation is 1 only applies its gain.
  const Tensor stats = at::arange(2, stored.scales.options()).expand_symint({grad.sym_size(0), 2});
  return {.parts = {grad},
          .producer = Producer::Norm,
          .aux = stats,
          .gain = stored.scales.select(1, 0)};
}

Tensor dequantize_stored(const Tensor& bytes, const Tensor& scale_inv) {
  check_bytes(bytes);
  if (bytes.dim() == 3) return dequantize_experts(bytes, scale_inv);
  // Where several grains fit a small weight, they mean the same.
  Grain grain = Grain::Tile;
  for (const Grain other : {Grain::Tensor, Grain::Row, Grain::Block, Grain::Micro}) {
    if (scales_fit(other, bytes, scale_inv)) grain = other;
  }
  const Operand operand = stored_operand({bytes, scale_inv, {Format::E4M3, grain}});
  return ops::dequantize(operand, bytes.sym_size(0), bytes.sym_size(1));
}

}  // namespace tfp8::layers
