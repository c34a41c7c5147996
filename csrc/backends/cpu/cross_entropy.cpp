// One row's cross-entropy with a running maximum (online softmax), and then its gradient.
#include "backends/cpu/convert.h"
#include "backends/cpu/kernels.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

TFP8_INLINE Ints lanes_below(int64_t count) { return lane_numbers() < static_cast<int32_t>(count); }

// Of the classes from `col` on. Missing lanes are zero.
template <class Count>
TFP8_INLINE Floats class_weights(const CrossEntropy& loss, int64_t col, Count lanes) {
  if (loss.class_weights != nullptr) return load_at<Dtype::Float32>(loss.class_weights, col, lanes);
  return lanes_below(loss.cols - col) ? splat(1) : Floats{};
}

template <Dtype dtype>
RowSums sum_row(const CrossEntropy loss, const void* logits) {
  float max = kLowestFloat;
  // A stretch is summed in FP32, and a whole vocabulary would lose digits there.
  double exps = 0, weights = 0, weighted = 0;
  for (int64_t col = 0; col < loss.cols; col += kTileCols) {
    const int64_t count = smaller(kTileCols, loss.cols - col);
    Stretch seen;
    Floats highest = splat(max), own_weights{}, own_weighted{}, own_exps{};
    for_vectors(count, [&](int64_t i, auto lanes) {
      Floats value = seen_logit<Math>(loss.form, load_at<dtype>(logits, col + i, lanes)).value;
      if (loss.form.smoothing != 0) {
        const Floats weight = class_weights(loss, col + i, lanes);
        own_weights += weight;
        own_weighted = multiply_add(value, weight, own_weighted);
      }
      value = lanes_below(count - i) ? value : splat(-__builtin_inff());
      highest = maximum(value, highest);
      store(seen.values + i, value);
    });
    const float new_max = max_lanes(highest);
    for (int64_t i = 0; i < count; i += kLanes) {
      own_exps += exp_or_zero<Math>(load<Floats>(seen.values + i) - new_max);
    }
    if (new_max != max) exps *= __builtin_exp(static_cast<double>(max) - new_max);
    max = new_max;
    exps += sum_lanes(own_exps);
    weights += sum_lanes(own_weights);
    weighted += sum_lanes(own_weighted);
  }
  return {max, static_cast<float>(exps), static_cast<float>(weights), static_cast<float>(weighted)};
}

template <Dtype dtype>
void write_gradient(const CrossEntropy loss, void* logits, int32_t target, float max,
                    const RowLoss result) {
  for_vectors(loss.cols, [&](int64_t col, auto lanes) {
    const auto [value, slope] = seen_logit<Math>(loss.form, load_at<dtype>(logits, col, lanes));
    Floats grad = exp_or_zero<Math>(value - max) * result.of_exp;
    if (loss.form.smoothing != 0) grad -= class_weights(loss, col, lanes) * result.of_weight;
    grad -=
        lane_numbers() + static_cast<int32_t>(col) == target ? splat(result.of_target) : Floats{};
    store_at<dtype>(logits, col, lanes, grad * slope);
  });
}

}  // namespace

void cross_entropy_row(const CrossEntropy& loss, int64_t row) {
  void* logits = loss.row_at(row);
  if (loss.targets[row] == loss.form.ignore_index) {
    loss.losses[row] = 0;
    if (loss.factors != nullptr) memset(logits, 0, loss.cols * size_of(loss.dtype));
    return;
  }
  const auto target =
      static_cast<int32_t>(loss.is_class(loss.targets[row]) ? loss.targets[row] : 0);
  with_dtype(loss.dtype, [&]<Dtype dtype>() {
    const RowSums sums = sum_row<dtype>(loss, logits);
    const Floats own = seen_logit<Math>(loss.form, load_at<dtype>(logits, target, 1)).value;
    const RowLoss result = row_loss(loss, row, sums, __builtin_logf(sums.exps), own[0]);
    loss.losses[row] = result.loss;
    if (loss.factors != nullptr) write_gradient<dtype>(loss, logits, target, sums.max, result);
  });
}

}  // namespace tfp8::cpu::TFP8_ISA
