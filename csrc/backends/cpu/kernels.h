// The single-threaded kernels of one instruction set. backend.cpp spreads them over threads.
#pragma once

#include "core/kernel_backend.h"

namespace tfp8::cpu {

// 64 rows give the transposed copy whole cache lines; 512 columns keep the prefetcher busy.
constexpr int64_t kTileRows = 64;
constexpr int64_t kTileCols = 512;

TFP8_INLINE void raise(float& amax, float value) {
  float seen = 0;
  __atomic_load(&amax, &seen, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange(&amax, &seen, &value, true, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED)) {
  }
}

// One pass over the source. Outputs are optional.
struct CastPass {
  const Source* source;
  Format format;
  float scale;
  uint8_t* data;
  uint8_t* transposed;
  float* strip_sums;  // [row tiles, padded(cols)]
};

// Whether scales are shared between tiles, so that a pass of its own has to measure them.
TFP8_INLINE bool lines_span_tiles(const BlockCast& cast) {
  return cast.grain == Grain::Row && larger(cast.source.rows, cast.source.cols) > kBlockSide;
}

// The part of a product's output that one task owns.
struct Block {
  int64_t row, rows, col, cols;
};

struct ProductKernel {
  // Row counts are best in multiples of `row_step`; column counts must be of `col_step`.
  int64_t row_step, col_step, max_rows, max_cols;
  int64_t (*scratch_floats)(const Product& product);
  void (*run)(const Product& product, const Block& block, float* scratch);
};

struct Kernels {
  const char* name;
  float (*cast_tile)(const CastPass& pass, int64_t row, int64_t col);  // returns the tile's amax
  // The same in address order, for a pass with neither a transposed copy nor sums.
  float (*cast_row)(const CastPass& pass, int64_t row);
  // `measuring` is the pass that finds the amax of whole lines, if they span tiles.
  void (*cast_block_tile)(const BlockCast& cast, bool measuring, int64_t row, int64_t col);
  void (*finish_sums)(const StripSums& sums, int64_t col);
  void (*transpose_tile)(const Transposition& transposition, int64_t row, int64_t col);
  void (*produce_row)(const Source& source, int64_t row, void* out);
  void (*norm_stats_row)(const NormStats& norm, int64_t row);
  void (*norm_backward_strip)(const NormBackward& norm, int64_t strip);
  void (*rotate_token)(const Rotation& rotation, int64_t token);
  void (*add_residual_row)(const Residual& residual, int64_t row);
  void (*combine_token)(const Routed& routed, const float* weights, int64_t token, void* out);
  void (*dot_token)(const Routed& routed, const void* tokens, int64_t token, float* out);
  // Blocks [begin, end), counted along the rows.
  void (*adam_blocks)(const AdamRule& rule, const AdamTensor& tensor, int64_t begin, int64_t end);
  void (*cross_entropy_row)(const CrossEntropy& loss, int64_t row);
  const ProductKernel& (*product)(const Product& product);  // null where ATen's product is used
};

#ifdef TFP8_ISA
namespace TFP8_ISA {
float cast_tile(const CastPass& pass, int64_t row, int64_t col);
float cast_row(const CastPass& pass, int64_t row);
void cast_block_tile(const BlockCast& cast, bool measuring, int64_t row, int64_t col);
void finish_sums(const StripSums& sums, int64_t col);
void transpose_tile(const Transposition& transposition, int64_t row, int64_t col);
void produce_row(const Source& source, int64_t row, void* out);
void norm_stats_row(const NormStats& norm, int64_t row);
void norm_backward_strip(const NormBackward& norm, int64_t strip);
void rotate_token(const Rotation& rotation, int64_t token);
void add_residual_row(const Residual& residual, int64_t row);
void combine_token(const Routed& routed, const float* weights, int64_t token, void* out);
void dot_token(const Routed& routed, const void* tokens, int64_t token, float* out);
void adam_blocks(const AdamRule& rule, const AdamTensor& tensor, int64_t begin, int64_t end);
void cross_entropy_row(const CrossEntropy& loss, int64_t row);
const ProductKernel& product_kernel(const Product& product);
extern const ProductKernel kFewRows;
extern const Kernels kKernels;
}  // namespace TFP8_ISA
#endif

}  // namespace tfp8::cpu
