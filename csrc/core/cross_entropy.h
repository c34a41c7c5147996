// Cross-entropy of rows of logits, whose gradient then takes their place (a fused softmax
// backward).
#pragma once

#include "core/formats.h"

namespace tfp8 {

// The loss sees cap * tanh(logit * scale / cap), or logit * scale if `cap` is zero.
struct LossForm {
  int64_t ignore_index;
  float scale, cap, smoothing;
};

struct CrossEntropy {
  void* logits;  // [rows, cols]
  Dtype dtype;
  int64_t rows, cols, stride;  // none is zero
  const int64_t* targets;      // one that is neither a class nor ignored gives NaN
  const float* class_weights;  // or null
  const float* factors;        // of each row's gradient. If null, the logits stay as they are.
  LossForm form;
  float* losses;

  TFP8_INLINE void* row_at(int64_t row) const {
    return static_cast<char*>(logits) + row * stride * size_of(dtype);
  }
  TFP8_INLINE bool is_class(int64_t target) const { return target >= 0 && target < cols; }
};

// Below the log of this a probability counts as zero. Subnormals would slow the products.
constexpr float kLeastLogProbability = -60;
// A finite start for a running maximum, so that a logit of -inf less it is not NaN.
constexpr float kLowestFloat = -0x1.FFFFFEp127F;

template <class T>
struct SeenLogit {
  T value, slope;
};

template <class Math, class T>
TFP8_INLINE SeenLogit<T> seen_logit(const LossForm& form, T logit) {
  if (form.cap == 0) return {logit * form.scale, T{} + form.scale};
  const T grown = Math::exp(logit * (2 * form.scale / form.cap));
  const T tangent = 1.0F - 2.0F * Math::reciprocal(grown + 1.0F);
  return {tangent * form.cap, (1.0F - tangent * tangent) * form.scale};
}

template <class Math, class T>
TFP8_INLINE T exp_or_zero(T below_max) {
  const T value = Math::exp(below_max);
  return below_max < kLeastLogProbability ? T{} : value;
}

// Over one row of seen logits.
struct RowSums {
  float max, exps;          // the second of exp(logit - max)
  float weights, weighted;  // for smoothing: the class weights, and the logits times them
};

// The gradient of a seen logit is of_exp * exp(logit - max) - of_weight * its class's weight, and
// for the target less of_target.
struct RowLoss {
  float loss;
  float of_exp, of_weight, of_target;
};

// `log_exps` is the log of `sums.exps`.
TFP8_INLINE RowLoss row_loss(const CrossEntropy& loss, int64_t row, const RowSums& sums,
                             float log_exps, float target_logit) {
  const int64_t target = loss.targets[row];
  if (!loss.is_class(target)) {
    const float nan = __builtin_nanf("");
    return {nan, nan, nan, nan};
  }
  const float smoothing = loss.form.smoothing;
  const float weight = loss.class_weights == nullptr ? 1 : loss.class_weights[target];
  const float own = (1 - smoothing) * weight;
  const float spread = smoothing / static_cast<float>(loss.cols);
  float value = own * (sums.max - target_logit + log_exps);
  if (smoothing != 0) value += spread * (sums.weights * (sums.max + log_exps) - sums.weighted);
  const float factor = loss.factors == nullptr ? 0 : loss.factors[row];
  return {value, factor * (own + spread * sums.weights) / sums.exps, factor * spread, factor * own};
}

}  // namespace tfp8
