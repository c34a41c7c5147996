// What goes into a cast and what comes out of it, as tensors.
#pragma once

#include <ATen/ATen.h>

#include <optional>
#include <vector>

#include "core/plan.h"
#include "core/source.h"

namespace tfp8 {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// One side of a product.
struct Operand {
  Tensor data;    // bytes, padded for the grain
  Tensor scales;  // a ScaleGrid; for Grain::Tensor a ScaleRecord, or just its inverse scale
  CastSpec spec;
};

// A core Source, held as tensors. Absent tensors are undefined.
struct SourceTensors {
  std::vector<Tensor> parts;  // 2-D, stacked by rows unless `side_by_side`
  bool side_by_side = false;
  Producer producer = Producer::Identity;
  Activation activation = Activation::Gelu;
  bool gated = false;
  Half half = Half::Both;
  bool zero_centered = false;
  Tensor aux = {};  // a norm's statistics, an activation's output gradient, or a gather's tokens
  Tensor gain = {};
  Tensor shift = {};
  Tensor keep = {};

  // Unless the parts are stacked.
  c10::SymInt rows() const { return (producer == Producer::Gather ? aux : parts[0]).sym_size(0); }
};

// A source whose tensors are known to fit together.
struct CheckedSource {
  SourceTensors tensors;
  c10::SymInt rows, cols;  // of the produced matrix

  const Tensor& first() const { return tensors.parts.front(); }

  CheckedSource with_half(Half half) const {
    CheckedSource other = *this;
    other.tensors.half = half;
    return other;
  }
};

// Which outputs of a cast are wanted.
struct CastOutputs {
  bool straight = false;
  bool transposed = false;
  std::optional<at::ScalarType> sums = {};

  bool operator==(const CastOutputs&) const = default;
};

// Only the wanted outputs may be read, but for Grain::Tensor both layouts always hold the record.
struct CastResult {
  Operand straight, transposed;
  Tensor sums;  // of the columns: the bias gradient
};

inline c10::SymInt sym_ceil_div(const c10::SymInt& size, int64_t step) {
  return (size + (step - 1)) / step;
}

inline c10::SymInt sym_padded(const c10::SymInt& size, Grain grain) {
  return sym_ceil_div(size, alignment_of(grain)) * alignment_of(grain);
}

// The shape and dtype of a ScaleGrid, from the operand's padded sizes.
inline c10::SymDimVector grid_shape(Grain grain, const c10::SymInt& rows, const c10::SymInt& cols) {
  const c10::SymInt down = sym_ceil_div(rows, kBlockSide);
  const c10::SymInt across = sym_ceil_div(cols, kBlockSide);
  if (grain == Grain::Row) return {rows};
  if (grain == Grain::Block) return {across, rows};
  if (grain == Grain::Tile) return {down, sym_ceil_div(across, 4) * 4};
  return {down, across, 512};
}

inline at::ScalarType grid_dtype(Grain grain) {
  return grain == Grain::Micro ? at::kByte : at::kFloat;
}

// Holds no tensor yet.
inline CastResult blank_result(const CastSpec& spec) {
  return {{{}, {}, spec}, {{}, {}, spec}, {}};
}

// The wanted bytes and their scales, uninitialised. The sums are left to the caller.
inline CastResult allocate_cast(const CheckedSource& source, const CastSpec& spec,
                                const CastOutputs& outputs) {
  const Grain grain = spec.grain;
  const at::TensorOptions bytes = source.first().options().dtype(at::kByte);
  const at::TensorOptions scales = bytes.dtype(grid_dtype(grain));
  const auto allocate = [&](Operand& operand, const c10::SymInt& down, const c10::SymInt& across) {
    operand.data = at::empty_symint({down, across}, bytes);
    if (grain == Grain::Tensor) return;
    operand.scales = at::empty_symint(grid_shape(grain, down, across), scales);
  };
  const c10::SymInt rows = sym_padded(source.rows, grain);
  const c10::SymInt cols = sym_padded(source.cols, grain);
  CastResult result = blank_result(spec);
  if (outputs.straight) allocate(result.straight, rows, cols);
  if (outputs.transposed) allocate(result.transposed, cols, rows);
  if (grain == Grain::Tensor) {
    result.straight.scales = result.transposed.scales = at::empty({kRecordSize}, scales);
  }
  return result;
}

}  // namespace tfp8
