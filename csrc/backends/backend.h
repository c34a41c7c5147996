// The primitives that every backend offers, on tensors. The operators check the arguments, select
// the device and keep meta tensors away.
#pragma once

#include <array>
#include <string>
#include <tuple>

#include "backends/operand.h"
#include "core/kernel_backend.h"

namespace tfp8 {

// Where a cast with one scale finds it, and what it does with its amax.
struct StoredScale {
  Tensor record;        // undefined for ScaleSource::Measured
  bool measure = true;  // false repeats an earlier cast
  bool raise_amax = false;
};

// The gemm: left * right^T + bias.
struct ProductTensors {
  Operand left, right;
  Tensor bias;
  bool accumulate;  // add to what the output holds
  bool fast_accumulation;
};

// One expert's share of a grouped product.
struct PlacedProduct {
  Tensor out;
  ProductTensors product;
};

// As in Residual. All but `branch` may be undefined, and are otherwise contiguous.
struct ResidualTensors {
  Tensor branch, skip, bias, mask;
  double scale;
  Tensor row_scale;
};

// `skip` may be undefined.
struct NormGradTensors {
  Tensor grad, input, stats, gain, skip;
  bool centered, zero_centered;
};

// As in AdamTensor. All are contiguous matrices, and those that the rule has no use for undefined.
struct AdamTensors {
  Tensor weight, grad, first, second, first_scales, second_scales, extra;
  uint32_t key, origin, row_stride;
};

// As in CrossEntropy. All are contiguous but `logits`, which may have gaps between its rows.
struct LossTensors {
  Tensor logits, targets, class_weights, factors;
  LossForm form;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string name() const = 0;

  // For Grain::Tensor.
  virtual CastResult cast(const CheckedSource& source, const CastSpec& spec,
                          const StoredScale& stored, const CastOutputs& outputs) const = 0;
  // The gate's and the value's half of a gated activation's gradient. `source` describes either.
  virtual std::array<CastResult, 2> cast_halves(const CheckedSource& source, const CastSpec& spec,
                                                const std::array<StoredScale, 2>& stored,
                                                const CastOutputs& outputs) const = 0;
  // For the finer grains. The source is not empty.
  virtual CastResult cast_blocks(const CheckedSource& source, const CastSpec& spec,
                                 const CastOutputs& outputs) const = 0;
  virtual void produce(const Tensor& out, const CheckedSource& source) const = 0;
  // `out` is padded, and `bytes` is not empty.
  virtual void transpose(const Tensor& out, const Tensor& bytes) const = 0;

  // No size is zero. If it declines, `out` is untouched.
  virtual Declined product(const Tensor& out, const ProductTensors& product) const = 0;

  // None accumulates. If it declines, all are still to be done.
  virtual Declined products(at::ArrayRef<PlacedProduct> products) const = 0;
  virtual Grouping grouping() const = 0;

  // As in KernelBackend. All tensors are contiguous, and `weights` may be undefined.
  virtual void combine(const Tensor& out, const Tensor& rows, const Tensor& positions,
                       const Tensor& weights) const = 0;
  virtual void dot_rows(const Tensor& out, const Tensor& rows, const Tensor& positions,
                        const Tensor& tokens) const = 0;

  // Takes only its options from `update`. The chosen tensors are contiguous, or undefined.
  virtual void update_scales(const Tensor& state, const ScaleUpdate& update,
                             const Tensor& chosen_amax, const Tensor& chosen_scale) const = 0;

  virtual Tensor norm_stats(const Tensor& input, bool centered, double eps) const = 0;
  // The input's gradient, and the gain's and shift's as two rows.
  virtual std::tuple<Tensor, Tensor> norm_backward(const NormGradTensors& norm) const = 0;

  virtual void rotate(const Tensor& out, const Tensor& input, const Tensor& cos, const Tensor& sin,
                      RotaryForm form) const = 0;
  virtual void add_residual(const Tensor& out, const ResidualTensors& residual) const = 0;

  virtual void adam_step(const AdamRule& rule, at::ArrayRef<AdamTensors> parameters) const = 0;
  virtual void cross_entropy(const Tensor& losses, const LossTensors& loss) const = 0;
};

// Ends a product: stores unpadded `sums` in `out`, with the bias if that is still to be added.
inline void finish_product(const Tensor& out, const Tensor& sums, const Tensor& bias,
                           bool accumulate) {
  if (bias.defined()) sums.add_(bias);
  if (sums.is_same(out)) return;
  accumulate ? out.add_(sums) : out.copy_(sums);
}

}  // namespace tfp8
