// What a cast reads: a matrix, or one computed on the fly and never written in high precision.
#pragma once

#include "core/activation.h"
#include "core/formats.h"

namespace tfp8 {

enum class Producer : int {
  Identity,
  Norm,            // (x - mean) * rstd * gain + shift
  Activation,      // act(x); gated, act(left half) * right half
  ActivationGrad,  // the gradient of that with respect to x, given `grad`
  Gather,          // x[tokens[row]] * gain[row], or zero. Only for finer scales than one.
};

struct RowStats {
  float mean;  // zero for RMSNorm
  float rstd;
};

// An infinite variance would give an rstd of zero, and so a row of plausible zeros. NaN is seen.
TFP8_INLINE float overflow_to_nan(float variance) { return variance + 0 * variance; }

// A parameter vector, whose dtype may differ from the activations'. Absent if `data` is null.
struct Vector {
  const void* data;
  Dtype dtype;
};

// Which columns of a gated activation's gradient are produced.
enum class Half : int { Both, Gate, Value };

// Query, key and value, their weights or their gradients, are read in place as one matrix x.
constexpr int kMaxParts = 3;

struct Source {
  Dtype dtype;
  int64_t rows, cols;  // of the produced matrix
  // Parts are stacked by rows, or lie side by side. Then each is contiguous, and a multiple of 16
  // columns wide.
  bool side_by_side;
  const void* part[kMaxParts];
  int64_t part_start[kMaxParts + 1];  // first row or column; the total for an unused part
  int64_t stride;                     // between rows of stacked parts, in elements
  const uint8_t* keep;                // if given, rows marked 0 are produced as zeros

  Producer producer;
  Activation activation;
  bool gated;
  Half half;
  int64_t width;     // of the activation's output. Gated, x has the gate and then the value.
  const void* grad;  // [rows, width], contiguous, in `dtype`
  const RowStats* stats;
  Vector gain, shift;
  float gain_offset;      // 1 for a zero-centred gain
  const int32_t* tokens;  // for Gather, whose x is one part, and whose gain is FP32 or absent

  TFP8_INLINE bool has_row(int64_t row) const {
    return row < rows && (keep == nullptr || keep[row] != 0);
  }

  // The row of x that is gathered into `row`, or -1.
  TFP8_INLINE int64_t token_of(int64_t row) const {
    const int64_t token = has_row(row) ? tokens[row] : -1;
    return token >= 0 && token < part_start[1] ? token : -1;
  }

  TFP8_INLINE float gain_of_row(int64_t row) const {
    return gain.data == nullptr ? 1 : static_cast<const float*>(gain.data)[row];
  }

  // The column of the whole gradient at which the produced matrix starts.
  TFP8_INLINE int64_t first_grad_col() const { return half == Half::Value ? width : 0; }

  // Where the part that holds a column ends. Up to there, a row's elements are neighbours.
  TFP8_INLINE int64_t part_end(int64_t col) const {
    if (!side_by_side) return INT64_MAX;
    return col >= part_start[2]   ? part_start[3]
           : col >= part_start[1] ? part_start[2]
                                  : part_start[1];
  }

  // The part that holds a row or, side by side, a column. Constant indices only: a computed one
  // would put a kernel's copy of this struct in local memory.
  TFP8_INLINE const void* part_of(int64_t line) const {
    static_assert(kMaxParts == 3);
    return line >= part_start[2] ? part[2] : line >= part_start[1] ? part[1] : part[0];
  }

  TFP8_INLINE int64_t part_begin(int64_t line) const {
    return line >= part_start[2] ? part_start[2] : line >= part_start[1] ? part_start[1] : 0;
  }

  // An element of x.
  TFP8_INLINE const void* at(int64_t row, int64_t col) const {
    const int64_t line = side_by_side ? col : row;
    const int64_t first = part_begin(line);
    const int64_t index =
        side_by_side ? row * (part_end(col) - first) + col - first : (row - first) * stride + col;
    return static_cast<const char*>(part_of(line)) + index * size_of(dtype);
  }
};

}  // namespace tfp8
