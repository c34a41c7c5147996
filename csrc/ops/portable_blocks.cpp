// The portable backend's fine-grained scales. Layouts come from permuting, not from ScaleGrid, so
// that `check` compares two independent accounts of them.
#include "ops/portable.h"

namespace tfp8::ops::portable {
namespace {

int64_t span_of(Grain grain, int64_t cols) {
  if (grain == Grain::Tensor || grain == Grain::Row) return larger<int64_t>(cols, 1);
  return grain == Grain::Micro ? kMicroWidth : kBlockSide;
}

Tensor pad_to(const Tensor& matrix, int64_t row_step, int64_t col_step) {
  const int64_t rows = matrix.size(0);
  const int64_t cols = matrix.size(1);
  return at::constant_pad_nd(
      matrix, {0, round_up(cols, col_step) - cols, 0, round_up(rows, row_step) - rows});
}

// Gives each element its block's entry.
Tensor spread(const Tensor& blocks, Grain grain, int64_t cols) {
  if (blocks.size(1) == 1) return blocks;
  return blocks.repeat_interleave(span_of(grain, cols), 1).narrow(1, 0, cols);
}

Tensor spread_down(const Tensor& tiles, int64_t rows) {
  return tiles.repeat_interleave(kBlockSide, 0).narrow(0, 0, rows);
}

// [rows, blocks]
Tensor block_amax(const Tensor& values, Grain grain) {
  const int64_t span = span_of(grain, values.size(1));
  Tensor amax = pad_to(finite_magnitude(values), 1, span).unflatten(1, {-1, span}).amax(2);
  if (grain != Grain::Tile) return amax;
  return spread_down(pad_to(amax, kBlockSide, 1).unflatten(0, {-1, kBlockSide}).amax(1),
                     values.size(0));
}

Tensor block_scale(const Tensor& amax, Format format) {
  return fresh_scale(amax, {format, ScaleSource::Measured, 0, true});
}

Tensor lay_out(const Tensor& scale_inv, const Tensor& amax, Grain grain) {
  if (grain == Grain::Row) return scale_inv.flatten();
  if (grain == Grain::Block) return scale_inv.t().clone(at::MemoryFormat::Contiguous);
  if (grain == Grain::Tile) return pad_to(scale_inv.slice(0, 0, std::nullopt, kBlockSide), 1, 4);
  const Tensor exponents =
      at::where(amax == 0, 0, scale_inv.view(at::kInt).bitwise_right_shift(23));
  const Tensor bytes = pad_to(exponents.to(at::kByte), kBlockSide, kQuarters);
  const int64_t down = bytes.size(0) / kBlockSide;
  return bytes.view({down, 4, 32, -1, kQuarters}).permute({0, 3, 2, 1, 4}).reshape({down, -1, 512});
}

std::tuple<Tensor, Tensor> cast_rows(const Tensor& values, Format format, Grain grain) {
  const Tensor amax = block_amax(values, grain);
  const Tensor scale = block_scale(amax, format);
  return {to_fp8(values, spread(scale, grain, values.size(1)), format),
          lay_out(scale.reciprocal(), amax, grain).contiguous()};
}

}  // namespace

CastResult cast_blocks(const SourceTensors& source, Format format, Grain grain,
                       CastOutputs outputs) {
  const Tensor produced = portable::produce(source);
  const Tensor values = pad_to(produced, alignment_of(grain), alignment_of(grain));
  CastResult result;
  if (outputs.sums) result.sums = produced.sum(0).to(*outputs.sums);
  if (outputs.data) std::tie(result.data, result.record) = cast_rows(values, format, grain);
  if (outputs.transposed) {
    std::tie(result.transposed, result.transposed_record) =
        cast_rows(values.t().contiguous(), format, grain);
  }
  return result;
}

Tensor element_scales(const Tensor& values, Format format, Grain grain) {
  return spread(block_scale(block_amax(values, grain), format), grain, values.size(1));
}

Tensor block_scale_inv(const Fp8Tensor& operand) {
  const Tensor& scales = operand.record;
  const int64_t rows = operand.data.size(0);
  const int64_t cols = operand.data.size(1);
  const int64_t blocks = ceil_div(cols, span_of(operand.grain, cols));
  switch (operand.grain) {
    case Grain::Tensor:
      return tensor_scale_inv(operand).expand({rows, 1});
    case Grain::Row:
      return scales.unsqueeze(1);
    case Grain::Block:
      return scales.t();
    case Grain::Tile:
      return spread_down(scales.narrow(1, 0, blocks), rows);
    case Grain::Micro:
      break;
  }
  const Tensor bytes =
      scales.unflatten(2, {32, 4, kQuarters}).permute({0, 3, 2, 1, 4}).flatten(3).flatten(0, 2);
  const Tensor exponents = bytes.narrow(0, 0, rows).narrow(1, 0, blocks).to(at::kInt);
  return exponents.bitwise_left_shift(23).view(at::kFloat);
}

Tensor dequantize(const Fp8Tensor& operand) {
  Tensor values = operand.data.view(fp8_type(operand.format)).to(at::kFloat);
  if (values.numel() == 0) return values;
  return values.mul_(spread(block_scale_inv(operand), operand.grain, values.size(1)));
}

}  // namespace tfp8::ops::portable
