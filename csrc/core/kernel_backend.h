// The few primitives that a kernel backend offers, on pointers. backends/adaptor.h makes a Backend
// of them. Callers validate sizes and own all memory; a kernel fills every byte of every output.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "core/adam.h"
#include "core/cross_entropy.h"
#include "core/grid.h"
#include "core/scale.h"
#include "core/source.h"

namespace tfp8 {

struct Cast {
  Source source;
  ScaleRule rule;
  const ScaleRecord* stored;  // null for ScaleSource::Measured
  float* running_amax;        // raised to this call's amax, if given
  bool measure;               // false repeats an earlier cast: a stored scale, and no amax
  // Outputs. All but `record` are optional.
  ScaleRecord* record;
  uint8_t* data;        // [padded(rows), padded(cols)]
  uint8_t* transposed;  // [padded(cols), padded(rows)]
  void* column_sums;    // [cols]: the bias gradient
  Dtype sums_dtype;
  float* scratch;  // KernelBackend::cast_scratch() floats
};

// A cast with fine-grained scales. They follow the contracted axis, so each layout has its own.
struct BlockCast {
  Source source;  // not empty
  Format format;
  Grain grain;
  // Outputs, optional in pairs, and padded for the grain.
  uint8_t* data;
  void* scales;
  uint8_t* transposed;
  void* transposed_scales;
  float* strip_sums;  // [row tiles, padded columns], which the caller adds. Not for a norm.
  // For Grain::Row, zeros: one for each row of every tile, then likewise for the columns.
  float* line_amax;

  TFP8_INLINE ScaleGrid grid(bool flipped = false) const {
    const int64_t rows = padded(source.rows, grain);
    const int64_t cols = padded(source.cols, grain);
    return {grain, flipped ? cols : rows, flipped ? rows : cols};
  }
  TFP8_INLINE float* amax_of_line(bool flipped, int64_t line) const {
    return line_amax + (flipped ? round_up(source.rows, kBlockSide) : 0) + line;
  }
};

// The last step to the column sums of a cast.
struct StripSums {
  const float* strips;  // [count, stride]
  int64_t count, stride;
  int64_t cols;
  void* out;  // [cols]
  Dtype dtype;
};

struct Fp8Operand {
  const uint8_t* data;  // row-major, `k` wide, rows padded
  Format format;
  Grain grain;
  const void* scale_inv;
  bool free_scales = false;  // finer scales that need not be powers of two; only on the right
  int64_t stride = 0;        // between rows, if more than `k`: a multiple of 16

  TFP8_INLINE int64_t row_stride(int64_t k) const { return larger(stride, k); }
};

// The gemm: out[n, m] = left[n, k] * right[m, k]^T + bias. `m` and `k` are multiples of 16; none is
// zero.
struct Product {
  Fp8Operand left, right;
  int64_t n, m, k;
  Dtype dtype;  // of `out` and `bias`
  void* out;
  const void* bias;
  bool accumulate;          // add to what `out` holds
  bool fast_accumulation;   // tensor cores may keep partial sums in reduced precision
  void* scratch;            // KernelBackend::product_scratch() bytes
  void* staging = nullptr;  // KernelBackend::product_staging() bytes
};

// Each row is a ScaleRecord and then a ring of `history_length` amaxes.
struct ScaleUpdate {
  float* state;
  int64_t rows, stride, history_length;
  Format forward_format, backward_format;
  int margin;
  bool most_recent;
  const float* chosen_amax;   // [rows], from a user's callable, or null
  const float* chosen_scale;  // likewise
};

struct NormStats {
  const void* input;  // [rows, cols], contiguous
  Dtype dtype;
  int64_t rows, cols;
  bool centered;  // LayerNorm rather than RMSNorm
  float eps;
  RowStats* stats;
};

// Parameter gradients are summed over strips of rows, and the caller adds the strips. A strip has
// this many rows unless KernelBackend::norm_strips() says otherwise.
constexpr int64_t kNormStripRows = 32;

struct NormBackward {
  const void *grad, *input;  // [rows, cols], contiguous and aligned to 16 bytes, as is `skip`
  Dtype dtype;
  int64_t rows, cols;
  bool centered;
  const RowStats* stats;
  Vector gain;
  float gain_offset;
  const void* skip;  // if given, a gradient that passed the norm by, and is added to `grad_input`
  void* grad_input;
  float* strips;  // [2, strips, cols]: for the gain, then for the shift
};

// out[padded(cols), padded(rows)] = input[rows, cols]^T, in bytes. The padding is zero.
struct Transposition {
  const uint8_t* input;
  int64_t rows, cols, stride;  // none is zero
  uint8_t* out;
};

// Cosines or sines, [outer, inner, entries].
struct RotaryTable {
  Vector values;
  int64_t outer_stride, inner_stride;  // zero to broadcast

  TFP8_INLINE int64_t start(int64_t outer, int64_t inner) const {
    return outer * outer_stride + inner * inner_stride;
  }
};

struct RotaryForm {
  bool interleaved;  // pair neighbours, not i with i + pairs
  bool per_channel;  // the tables have 2 * pairs entries. Interleaved, only the first half is read.
  bool backward;     // the transposed map, which gives the gradient
};

// Rotary embedding (rope) of x[outer, inner, heads, width] into a contiguous `out`. The first
// `pairs` pairs of channels turn, and the rest are copied. Pair i, (a, b), becomes
// (a cos[i] - b sin[i], b cos[j] + a sin[j]), where j = i + second_entry().
struct Rotation {
  const void* input;
  Dtype dtype;
  int64_t outer, inner, heads, width, pairs;
  int64_t outer_stride, inner_stride, head_stride;
  RotaryTable cos, sin;
  RotaryForm form;
  void* out;

  TFP8_INLINE int64_t second_entry() const {
    return form.per_channel && !form.interleaved ? pairs : 0;
  }
  // Where the sines for a pair's first (0) or second channel start. Backward, they change places
  // and signs.
  TFP8_INLINE int64_t sine_entry(int channel) const {
    return (channel == 1) == form.backward ? 0 : second_entry();
  }
  TFP8_INLINE float sine_sign() const { return form.backward ? -1 : 1; }
};

// out = skip + (branch + bias) * mask * scale * row_scale, all contiguous. Only `branch` is needed.
// A row whose scale is zero contributes nothing, even if it holds NaN.
struct Residual {
  const void *branch, *skip;
  Dtype branch_dtype, dtype;  // `dtype` is of `skip` and `out`
  int64_t rows, cols;
  Vector bias;
  const uint8_t* mask;
  float scale;
  const float* row_scale;
  void* out;
};

// Experts' rows, and the tokens that they belong to. All is contiguous.
struct Routed {
  const void* rows;          // [count, cols]
  Dtype dtype;               // of the rows and of the tokens
  const int32_t* positions;  // [tokens, choices]: each token's rows. Any other number means none.
  int64_t count, cols, tokens, choices;

  // Null if there is none.
  TFP8_INLINE const void* row_of(int64_t slot) const {
    const int64_t row = positions[slot];
    if (row < 0 || row >= count) return nullptr;
    return static_cast<const char*>(rows) + row * cols * size_of(dtype);
  }
};

// How a backend multiplies groups of rows, each by the weight of its own expert.
enum class Grouping {
  Exact,     // products() over just the rows that hold tokens
  Padded,    // products() over whole groups, whose fewer sizes need fewer plans
  Borrowed,  // PyTorch's grouped product, which reads the sizes on the device
};

// Why a product was not computed. The caller then multiplies the same bytes with ATen.
struct Declined {
  bool declined = false;
  std::string warning;  // empty where ATen's product is the intended path
};

class KernelBackend {
 public:
  virtual ~KernelBackend() = default;
  virtual std::string name() const = 0;

  virtual int64_t cast_scratch(int64_t rows, int64_t cols, bool column_sums) const = 0;
  virtual void cast(const Cast& cast) const = 0;
  // Both halves of a gated activation's gradient, each with its own scale. They differ only in
  // `source.half`, their stored scales and their outputs.
  virtual void cast_halves(const Cast& gate, const Cast& value) const {
    cast(gate);
    cast(value);
  }
  virtual void cast_blocks(const BlockCast& cast) const = 0;
  // Each returns false to leave the work to ATen, whose calls cost more than a small cast.
  virtual bool clear(float* /*values*/, int64_t /*count*/) const { return false; }
  virtual bool add_strips(const StripSums& /*sums*/) const { return false; }
  virtual void transpose(const Transposition& transposition) const = 0;
  // Writes the source, unpadded, in its own dtype.
  virtual void produce(const Source& source, void* out) const = 0;

  virtual int64_t product_scratch() const = 0;
  // Room to restate a product whose scales the hardware does not take as they are.
  virtual int64_t product_staging(const Product& /*product*/) const { return 0; }
  virtual bool adds_bias(Dtype dtype) const = 0;
  // Whether `n` must count the left operand's padding too.
  virtual bool pads_rows(Grain grain) const = 0;
  // Whether `m` must count all of the right operand's padding, which for MX goes beyond 16.
  virtual bool pads_columns() const { return true; }
  virtual Declined product(const Product& product) const = 0;
  // Independent products, none of which accumulates. They may share their scratch.
  virtual Declined products(std::span<const Product> products) const {
    for (const Product& each : products) {
      if (Declined answer = product(each); answer.declined) return answer;
    }
    return {};
  }
  virtual Grouping grouping() const = 0;

  // out[tokens, cols]: each token's rows, times `weights` if given, summed in the order of choice.
  virtual void combine(const Routed& routed, const float* weights, void* out) const = 0;
  // out[tokens, choices]: the dot product of each row with its token's row of `tokens`.
  virtual void dot_rows(const Routed& routed, const void* tokens, float* out) const = 0;

  virtual void update_scales(const ScaleUpdate& update) const = 0;
  virtual void norm_stats(const NormStats& norm) const = 0;
  virtual int64_t norm_strips(int64_t rows, int64_t /*cols*/) const {
    return ceil_div(rows, kNormStripRows);
  }
  virtual void norm_backward(const NormBackward& norm) const = 0;
  virtual void rotate(const Rotation& rotation) const = 0;
  virtual void add_residual(const Residual& residual) const = 0;

  virtual void adam_step(const AdamRule& rule, std::span<const AdamTensor> tensors) const = 0;
  virtual void cross_entropy(const CrossEntropy& loss) const = 0;
};

}  // namespace tfp8
