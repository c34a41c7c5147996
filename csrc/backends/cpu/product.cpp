// The blocked product (gemm). FP8 is decoded while packing, exactly, and accumulated in FP32.
//
// A block of the left operand sits in L2 and one panel of the right in L1. Every output sums over k
// in order, so no result depends on the blocking or on the number of threads.
#include "backends/cpu/product.h"

#include "backends/cpu/kernels.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

// A packed lane holds one FP32 value, or two BF16 values for vdpbf16ps. The register tile is
// kRows by two vectors, which leaves just enough registers for the operands.
#ifdef TFP8_AVX512
constexpr int64_t kPerLane = 2;
constexpr int64_t kRows = 12;
#else
constexpr int64_t kPerLane = 1;
constexpr int64_t kRows = 6;
#endif
constexpr int64_t kCols = 2 * kLanes;
constexpr int64_t kDepth = 256;  // a 16 KiB panel
constexpr int64_t kSteps = kDepth / kPerLane;
constexpr int64_t kMaxRows = 40 * kRows;  // a 240 KiB block
constexpr int64_t kMaxCols = 1024;

constexpr int64_t kLeftFloats = kMaxRows * kSteps;
constexpr int64_t kPanelFloats = kCols * kSteps;
constexpr int64_t kTileFloats = kRows * kCols;

TFP8_INLINE Floats accumulate(Floats left, Floats right, Floats sum) {
#ifdef TFP8_AVX512
  return dot_pairs(left, right, sum);
#else
  return multiply_add(left, right, sum);
#endif
}

// Rows stay rows: the microkernel broadcasts from them.
template <Format format>
void pack_left(const Rows& left, const Block& block, int64_t first, int64_t depth, float* to) {
  const int64_t end = block.row + block.rows;
  for (int64_t row = block.row; row < end; ++row, to += kSteps) {
    const uint8_t* from = left.at(row, first);
    if (row + 4 < end) {
      for (int64_t k = 0; k < depth; k += 64) __builtin_prefetch(left.at(row + 4, first + k));
    }
    for (int64_t k = 0; k < depth;) {
      const float scale_inv = left.scale_inv(row, first + k);
      for (const int64_t stop = smaller(depth, k + left.span); k < stop; k += kLanes) {
        const Floats values = load_fp8<format>(from + k) * scale_inv;
        if constexpr (kPerLane == 2) {
          store(to + k / 2, to_shorts(as<Ints>(values) >> 16));
        } else {
          store(to + k, values);
        }
      }
    }
  }
}

// Transposed to [k][column] while still bytes, where it is cheapest.
template <Format format, bool fold>
void pack_right(const Rows& right, int64_t first_col, int64_t cols, int64_t first, int64_t depth,
                float* to) {
  alignas(64) uint8_t bytes[16][kCols] = {};
  alignas(64) float scale_inv[kCols] = {};
  const auto decode = [&](int64_t i, int64_t col) {
    return as<Words>(load_fp8<format>(&bytes[i][col]) * load<Floats>(scale_inv + col));
  };
  for (int64_t k = 0; k < depth; k += 16) {
    for (int64_t col = 0; (k & (right.span - 1)) == 0 && col < cols; ++col) {
      scale_inv[col] = fold ? right.scale_inv(first_col + col, first + k) : 1;
    }
    for (int64_t col = 0; col < cols; col += 16) {
      transpose16(right.at(first_col + col, first + k), right.stride, &bytes[0][col], kCols);
    }
    for (int64_t i = 0; i < 16; i += kPerLane) {
      for (int64_t col = 0; col < kCols; col += kLanes, to += kLanes) {
        Words lanes = decode(i, col);
        if constexpr (kPerLane == 2) lanes = (lanes >> 16) | (decode(i + 1, col) & 0xFFFF0000U);
        store(to, lanes);
      }
    }
  }
}

template <int64_t rows>
void multiply_tile(const float* left, const float* right, int64_t steps, bool first, float* tile) {
  Floats sums[rows][2];
#pragma GCC unroll 12
  for (int64_t r = 0; r < rows; ++r) {
    sums[r][0] = first ? Floats{} : load<Floats>(tile + r * kCols);
    sums[r][1] = first ? Floats{} : load<Floats>(tile + r * kCols + kLanes);
    __builtin_prefetch(tile + kTileFloats + r * kCols, 1);
  }
#pragma GCC unroll 4
  for (int64_t step = 0; step < steps; ++step) {
    const auto low = load<Floats>(right + step * kCols);
    const auto high = load<Floats>(right + step * kCols + kLanes);
#pragma GCC unroll 12
    for (int64_t r = 0; r < rows; ++r) {
      const auto value = as<Floats>(Words{} + load<uint32_t>(left + r * kSteps + step));
      sums[r][0] = accumulate(value, low, sums[r][0]);
      sums[r][1] = accumulate(value, high, sums[r][1]);
    }
  }
#pragma GCC unroll 12
  for (int64_t r = 0; r < rows; ++r) {
    store(tile + r * kCols, sums[r][0]);
    store(tile + r * kCols + kLanes, sums[r][1]);
  }
}

template <int64_t most = kRows>
TFP8_INLINE void multiply_rows(int64_t rows, const float* left, const float* right, int64_t steps,
                               bool first, float* tile) {
  if (rows >= most) return multiply_tile<most>(left, right, steps, first, tile);
  if constexpr (most > 1) multiply_rows<most - 1>(rows, left, right, steps, first, tile);
}

// `sums` holds one panel after another, each [panel_rows][kCols].
template <Dtype dtype>
void write_block(const Product& product, const Block& block, const float* sums,
                 int64_t panel_rows) {
  const Epilogue<dtype> epilogue(product);
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t col = 0; col < block.cols; col += kLanes) {
      const float* sum = sums + (col / kCols * panel_rows + row) * kCols + col % kCols;
      epilogue.write(block.row + row, block.col + col, load<Floats>(sum));
    }
  }
}

// Adds the sums over one block of the depth, times the scales of their columns.
void add_scaled(const float* partial, const float* scale_inv, int64_t rows, bool first,
                float* tile) {
  for (int64_t i = 0; i < rows * kCols; i += kLanes) {
    const Floats before = first ? Floats{} : load<Floats>(tile + i);
    store(tile + i,
          multiply_add(load<Floats>(partial + i), load<Floats>(scale_inv + i % kCols), before));
  }
}

// Without `fold`, the right operand's scales wait for the sums over each 128 of the depth.
template <bool fold>
void multiply_block(const Product& product, const Block& block, float* scratch) {
  float* left = scratch;
  float* panel = left + kLeftFloats;
  float* sums = panel + kPanelFloats;
  // Odd, so that reading one row across the panels does not land in a single cache set.
  const int64_t panel_rows = block.rows | 1;
  const auto decode_left =
      with_format(product.left.format, []<Format format>() { return &pack_left<format>; });
  const auto decode_right =
      with_format(product.right.format, []<Format format>() { return &pack_right<format, fold>; });
  const Rows left_rows(product.left, product.n, product.k);
  const Rows right_rows(product.right, product.m, product.k);

  constexpr int64_t kStride = fold ? kDepth : kBlockSide;
  for (int64_t k = 0; k < product.k; k += kStride) {
    const int64_t depth = smaller(kStride, product.k - k);
    decode_left(left_rows, block, k, depth, left);
    for (int64_t col = 0; col < block.cols; col += kCols) {
      const uint8_t* right = right_rows.at(block.col + col, k);
      decode_right(right_rows, block.col + col, smaller(kCols, block.cols - col), k, depth, panel);

      // The next panel arrives while this one is multiplied.
      for (int64_t next = kCols; next < smaller(2 * kCols, block.cols - col); ++next) {
        for (int64_t i = 0; i < depth; i += 64)
          __builtin_prefetch(right + next * right_rows.stride + i, 0, 2);
      }
      alignas(64) float scale_inv[kCols] = {};
      for (int64_t i = 0; !fold && i < smaller(kCols, block.cols - col); ++i) {
        scale_inv[i] = right_rows.scale_inv(block.col + col + i, k);
      }
      for (int64_t row = 0; row < block.rows; row += kRows) {
        alignas(64) float partial[2 * kTileFloats];  // the second half is only prefetched
        float* tile = sums + col * panel_rows + row * kCols;
        multiply_rows(block.rows - row, left + row * kSteps, panel, depth / kPerLane,
                      k == 0 || !fold, fold ? tile : partial);
        if (!fold) add_scaled(partial, scale_inv, smaller(kRows, block.rows - row), k == 0, tile);
      }
    }
  }
  with_dtype(product.dtype,
             [&]<Dtype dtype>() { write_block<dtype>(product, block, sums, panel_rows); });
}

template <bool fold>
const ProductKernel kBlocked = {
    .row_step = kRows,
    .col_step = kCols,
    .max_rows = kMaxRows,
    .max_cols = kMaxCols,
    .scratch_floats =
        [](const Product&) {
          return kLeftFloats + kPanelFloats + (kMaxRows + 1) * kMaxCols + 2 * kTileFloats;
        },
    .run = multiply_block<fold>,
};

// It reads the scales, and not `free_scales`: a wrong flag would cut them to 8 bits unnoticed.
[[maybe_unused]] bool folds_into_bf16(const Rows& right) {
  if (right.grid.grain == Grain::Tensor || right.grid.grain == Grain::Micro) return true;
  const auto* scales = static_cast<const float*>(right.scales);
  uint32_t mantissas = 0;
  for (int64_t i = 0; i < right.grid.bytes() / 4; ++i) mantissas |= load<uint32_t>(scales + i);
  return (mantissas & 0x7FFFFFU) == 0;
}

}  // namespace

const ProductKernel& product_kernel(const Product& product) {
  // Short rows would not repay the sum across lanes.
  const bool few_rows = product.n <= kFewRows.max_rows && product.k >= kBlockSide &&
                        product.right.format == Format::E4M3;
  if (few_rows) return kFewRows;
#ifdef TFP8_AVX512
  if (!folds_into_bf16({product.right, product.m, product.k})) return kBlocked<false>;
#endif
  return kBlocked<true>;
}

}  // namespace tfp8::cpu::TFP8_ISA
