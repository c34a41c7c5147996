// cast_blocks: the cast with row, block, tile or MX scales.
#include "ops/operator.h"
#include "ops/portable.h"
#include "ops/selection.h"
#include "ops/source.h"

namespace tfp8::ops {
namespace {

CastResult allocate(const CheckedSource& source, Grain grain, const CastOutputs& outputs) {
  const at::TensorOptions bytes = source.first().options().dtype(at::kByte);
  const at::TensorOptions scales = bytes.dtype(grid_dtype(grain));
  const c10::SymInt rows = sym_padded(source.rows, grain);
  const c10::SymInt cols = sym_padded(source.cols, grain);
  CastResult result;
  if (outputs.data) {
    result.data = at::empty_symint({rows, cols}, bytes);
    result.record = at::empty_symint(grid_shape(grain, rows, cols), scales);
  }
  if (outputs.transposed) {
    result.transposed = at::empty_symint({cols, rows}, bytes);
    result.transposed_record = at::empty_symint(grid_shape(grain, cols, rows), scales);
  }
  return result;
}

CastResult cast_natively(const Backend& backend, CheckedSource& source, Format format, Grain grain,
                         const CastOutputs& outputs) {
  CastResult result = allocate(source, grain, outputs);
  BlockCast cast{.source = source.native(),
                 .format = format,
                 .grain = grain,
                 .data = pointer<uint8_t>(result.data),
                 .scales = pointer(result.record),
                 .transposed = pointer<uint8_t>(result.transposed),
                 .transposed_scales = pointer(result.transposed_record),
                 .strip_sums = nullptr,
                 .line_amax = nullptr};
  const ScaleGrid grid = cast.grid();
  const at::TensorOptions floats = source.first().options().dtype(at::kFloat);
  Tensor strips, lines;
  if (outputs.sums) strips = at::empty({grid.tiles_down(), grid.cols}, floats);
  if (grain == Grain::Row) {
    lines = at::zeros({(grid.tiles_down() + grid.tiles_across()) * kBlockSide}, floats);
  }
  cast.strip_sums = pointer<float>(strips);
  cast.line_amax = pointer<float>(lines);
  backend.cast_blocks(cast);
  if (outputs.sums) result.sums = strips.narrow(1, 0, cast.source.cols).sum(0).to(*outputs.sums);
  return result;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> cast_blocks_kernel(
    at::TensorList input, int64_t format_code, int64_t grain_code, bool data, bool transposed,
    std::optional<at::ScalarType> sums, at::IntArrayRef producer, const OptionalTensor& aux,
    const OptionalTensor& gain, const OptionalTensor& shift, const OptionalTensor& keep) {
  CheckedSource source(input, producer, aux, gain, shift, keep);
  const Format format = parse_format(format_code);
  const Grain grain = parse_grain(grain_code);
  const CastOutputs outputs{data, transposed, sums};
  const at::TensorOptions options = source.first().options();
  dtype_of(source.first().scalar_type(), "an FP8 cast's input");
  dtype_of(sums.value_or(at::kFloat), "the column sums");
  TORCH_CHECK_VALUE(grain != Grain::Tensor, "cast_blocks needs a fine grain, not ", grain_code);
  TORCH_CHECK_VALUE(!sums || source.tensors.producer != Producer::Norm, "producer ", producer,
                    " has no column sums");

  const c10::DeviceGuard guard(options.device());
  CastResult result;
  if (options.device().is_meta() || source.rows == 0 || source.cols == 0) {
    result = allocate(source, grain, outputs);
    for (const Tensor& scales : {result.record, result.transposed_record}) {
      if (scales.defined() && !scales.is_meta()) scales.fill_(1);
    }
    if (sums) result.sums = at::zeros_symint({source.cols}, options.dtype(sums));
  } else if (const Backend* backend = backend_for(options.device())) {
    result = cast_natively(*backend, source, format, grain, outputs);
  } else {
    result = portable::cast_blocks(source.tensors, format, grain, outputs);
  }
  const auto or_empty = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor : at::empty({0}, options);
  };
  return {or_empty(result.data), or_empty(result.transposed), or_empty(result.record),
          or_empty(result.sums), or_empty(result.transposed_record)};
}

}  // namespace

CastResult cast_blocks(const SourceTensors& source, Format format, Grain grain,
                       CastOutputs outputs) {
  static const auto op =
      find_operator<decltype(cast_blocks_kernel)>("transformer_fp8::cast_blocks");
  return std::make_from_tuple<CastResult>(
      op.call(source.parts, static_cast<int64_t>(format), static_cast<int64_t>(grain), outputs.data,
              outputs.transposed, outputs.sums, producer_argument(source), optional(source.aux),
              optional(source.gain), optional(source.shift), optional(source.keep)));
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<cast_blocks_kernel>(
      library, "cast_blocks",
      std::string("(Tensor[] input, int format, int grain, bool data=True, bool transposed=False, "
                  "ScalarType? sums=None, ") +
          kSourceArguments + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace tfp8::ops
