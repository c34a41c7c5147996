// Row statistics and the backward pass of LayerNorm and RMSNorm.
#include "backends/cpu/convert.h"
#include "backends/cpu/kernels.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

// Sums term(x) over a row. Lanes past its end hold `filler`, for which the term must be zero.
template <class Term>
float sum_row(const NormStats& norm, int64_t row, float filler, Term term) {
  Stretch x;
  Floats total{};
  for (int64_t col = 0; col < norm.cols; col += kTileCols) {
    const int64_t count = smaller(kTileCols, norm.cols - col);
    read_floats(norm.input, norm.dtype, row * norm.cols + col, count, x.values);
    store(x.values + count, splat(filler));
    Floats sum{};
    for (int64_t i = 0; i < count; i += kLanes) sum += term(load<Floats>(x.values + i));
    total += sum;
  }
  return sum_lanes(total);
}

// A stretch of one row: the normalised input, and the gradient before and after the gain.
struct BackwardStretch {
  Stretch unit, grad, scaled;

  void read(const NormBackward& norm, int64_t row, int64_t col, int64_t count) {
    const RowStats stats = norm.stats[row];
    read_floats(norm.input, norm.dtype, row * norm.cols + col, count, unit.values);
    read_floats(norm.grad, norm.dtype, row * norm.cols + col, count, grad.values);
    read_floats(norm.gain.data, norm.gain.dtype, col, count, scaled.values);
    const float offset = norm.gain_offset;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(unit.values + i, (load<Floats>(unit.values + i) - stats.mean) * stats.rstd);
      store(scaled.values + i,
            (load<Floats>(scaled.values + i) + offset) * load<Floats>(grad.values + i));
    }
  }
};

}  // namespace

void norm_stats_row(const NormStats& norm, int64_t row) {
  const auto cols = static_cast<float>(norm.cols);
  // Two passes: E[x^2] - E[x]^2 cancels when the mean is large.
  const float mean = norm.centered ? sum_row(norm, row, 0, [](Floats x) { return x; }) / cols : 0;
  const float squares = sum_row(norm, row, mean, [=](Floats x) { return (x - mean) * (x - mean); });
  norm.stats[row] = {mean, 1 / __builtin_sqrtf(overflow_to_nan(squares / cols) + norm.eps)};
}

void norm_backward_strip(const NormBackward& norm, int64_t strip) {
  const int64_t first = strip * kNormStripRows;
  const int64_t rows = smaller(kNormStripRows, norm.rows - first);
  BackwardStretch stretch;

  // Each row's means of the scaled gradient, alone and times the normalised input.
  float mean_grad[kNormStripRows];
  float mean_product[kNormStripRows];
  for (int64_t r = 0; r < rows; ++r) {
    Floats grads{};
    Floats products{};
    for (int64_t col = 0; col < norm.cols; col += kTileCols) {
      const int64_t count = smaller(kTileCols, norm.cols - col);
      stretch.read(norm, first + r, col, count);
      for (int64_t i = 0; i < count; i += kLanes) {
        const auto scaled = load<Floats>(stretch.scaled.values + i);
        grads += scaled;
        products = multiply_add(scaled, load<Floats>(stretch.unit.values + i), products);
      }
    }
    mean_grad[r] = norm.centered ? sum_lanes(grads) / static_cast<float>(norm.cols) : 0;
    mean_product[r] = sum_lanes(products) / static_cast<float>(norm.cols);
  }

  // The input gradient, and this strip's share of the parameter gradients.
  const int64_t strips = ceil_div(norm.rows, kNormStripRows);
  for (int64_t col = 0; col < norm.cols; col += kTileCols) {
    const int64_t count = smaller(kTileCols, norm.cols - col);
    Stretch gain{};
    Stretch shift{};
    for (int64_t r = 0; r < rows; ++r) {
      stretch.read(norm, first + r, col, count);
      const float rstd = norm.stats[first + r].rstd;
      float* result = stretch.scaled.values;
      for (int64_t i = 0; i < count; i += kLanes) {
        const auto unit = load<Floats>(stretch.unit.values + i);
        const auto grad = load<Floats>(stretch.grad.values + i);
        store(gain.values + i, multiply_add(grad, unit, load<Floats>(gain.values + i)));
        store(shift.values + i, grad + load<Floats>(shift.values + i));
        store(result + i,
              (load<Floats>(result + i) - mean_grad[r] - unit * mean_product[r]) * rstd);
      }
      if (norm.skip != nullptr) {
        float* skip = stretch.grad.values;
        read_floats(norm.skip, norm.dtype, (first + r) * norm.cols + col, count, skip);
        for (int64_t i = 0; i < count; i += kLanes) {
          store(result + i, load<Floats>(result + i) + load<Floats>(skip + i));
        }
      }
      write_floats(result, norm.grad_input, norm.dtype, (first + r) * norm.cols + col, count);
    }
    memcpy(norm.strips + strip * norm.cols + col, gain.values, count * sizeof(float));
    memcpy(norm.strips + (strips + strip) * norm.cols + col, shift.values, count * sizeof(float));
  }
}

}  // namespace tfp8::cpu::TFP8_ISA
