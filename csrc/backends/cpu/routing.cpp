// From experts' rows back to their tokens (unpermute), and the gradient of the routing weights.
#include "backends/cpu/convert.h"
#include "backends/cpu/kernels.h"

namespace tfp8::cpu::TFP8_ISA {

void combine_token(const Routed& routed, const float* weights, int64_t token, void* out) {
  for (int64_t col = 0; col < routed.cols; col += kTileCols) {
    const int64_t count = smaller(kTileCols, routed.cols - col);
    Stretch sums = {};
    for (int64_t slot = token * routed.choices; slot < (token + 1) * routed.choices; ++slot) {
      const void* row = routed.row_of(slot);
      if (row == nullptr) continue;
      const Floats weight = splat(weights == nullptr ? 1 : weights[slot]);
      with_dtype(routed.dtype, [&]<Dtype dtype>() {
        for_vectors(count, [&](int64_t i, auto lanes) {
          const Floats value = load_at<dtype>(row, col + i, lanes);
          store(sums.values + i, multiply_add(value, weight, load<Floats>(sums.values + i)));
        });
      });
    }
    write_floats(sums.values, out, routed.dtype, token * routed.cols + col, count);
  }
}

void dot_token(const Routed& routed, const void* tokens, int64_t token, float* out) {
  for (int64_t slot = token * routed.choices; slot < (token + 1) * routed.choices; ++slot) {
    const void* row = routed.row_of(slot);
    Floats sums{};
    with_dtype(routed.dtype, [&]<Dtype dtype>() {
      for_vectors(row == nullptr ? 0 : routed.cols, [&](int64_t i, auto lanes) {
        const Floats own = load_at<dtype>(tokens, token * routed.cols + i, lanes);
        sums = multiply_add(load_at<dtype>(row, i, lanes), own, sums);
      });
    });
    out[slot] = sum_lanes(sums);
  }
}

}  // namespace tfp8::cpu::TFP8_ISA
