// A recipe as data: how each tensor of a linear layer is cast, and how each product is computed.
#pragma once

#include <array>

#include "core/grid.h"
#include "core/scale.h"

namespace tfp8 {

// How one tensor is cast. A product reads only the format, the grain and `free_scales`.
struct CastSpec {
  Format format = Format::E4M3;
  Grain grain = Grain::Tensor;
  // A finer grain ignores these: its scales are always measured, and powers of two.
  ScaleSource source = ScaleSource::Measured;
  int margin = 0;
  bool power_of_two = false;
  // Of a frozen weight that someone else cast: its finer scales need not be powers of two.
  bool free_scales = false;

  ScaleRule rule() const { return {format, source, margin, power_of_two}; }
};

// Dequantized is High for a backward product, but on the values that fprop's casts kept.
enum class Precision : int { Fp8, FastFp8, High, Dequantized };
constexpr bool is_fp8(Precision precision) {
  return precision == Precision::Fp8 || precision == Precision::FastFp8;
}

enum class Recording : int { Off, Training, Calibrating };

struct Plan {
  std::array<CastSpec, kRoles> specs;
  Precision forward, input_grad, weight_grad;
  Recording recording;
  bool overwrite_main_grad;
};

}  // namespace tfp8
