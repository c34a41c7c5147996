// What the two product kernels share: an operand's rows, and the last step to the output.
#pragma once

#include "backends/cpu/convert.h"

namespace tfp8::cpu::TFP8_ISA {

// Fine-grained scales are folded into decoded values. That is exact for powers of two, and any
// other scale costs one rounding to FP32.
struct Rows {
  Rows(const Fp8Operand& operand, int64_t rows, int64_t k)
      : data(operand.data),
        scales(operand.scale_inv),
        grid{operand.grain, padded(rows, operand.grain), k},
        stride(operand.row_stride(k)),
        span(operand.grain == Grain::Micro   ? kMicroWidth
             : operand.grain >= Grain::Block ? kBlockSide
                                             : int64_t{1} << 62) {}

  const uint8_t* at(int64_t row, int64_t col) const { return data + row * stride + col; }
  float scale_inv(int64_t row, int64_t col) const { return grid.foldable(scales, row, col); }

  const uint8_t* data;
  const void* scales;
  ScaleGrid grid;
  int64_t stride;
  int64_t span;  // the columns that share a scale: a power of two
};

template <Dtype dtype>
class Epilogue {
 public:
  explicit Epilogue(const Product& product)
      : product_(product), left_(unfolded(product.left)), right_(unfolded(product.right)) {}

  TFP8_INLINE void write(int64_t row, int64_t col, Floats sums) const {
    char* out = static_cast<char*>(product_.out) + (row * product_.m + col) * size_of(dtype);
    // Applied in turn: the product of two tiny inverse scales would underflow.
    Floats value = sums * left_ * right_;
    if (product_.bias != nullptr) {
      value += load_as<dtype>(static_cast<const char*>(product_.bias) + col * size_of(dtype));
    }
    if (product_.accumulate) value += load_as<dtype>(out);
    store_as<dtype>(out, value);
  }

 private:
  static float unfolded(const Fp8Operand& operand) {
    return operand.grain == Grain::Tensor ? *static_cast<const float*>(operand.scale_inv) : 1;
  }

  Product product_;
  float left_, right_;
};

}  // namespace tfp8::cpu::TFP8_ISA
