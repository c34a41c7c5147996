// core/cross_entropy.h again, in ATen.
#include "backends/portable/portable.h"

namespace tfp8::portable {

void cross_entropy(const Tensor& losses, const LossTensors& loss) {
  const auto [ignore_index, scale, cap, smoothing] = loss.form;
  const int64_t classes = loss.logits.size(1);
  Tensor seen = loss.logits.to(losses.scalar_type()) * scale;
  Tensor slope = at::full({}, scale, seen.options());
  if (cap != 0) {
    const Tensor tangent = (seen / cap).tanh_();
    seen = tangent * cap;
    slope = (1 - tangent.square()) * scale;
  }
  const Tensor log_probabilities = seen.log_softmax(1);

  const Tensor given = loss.targets.unsqueeze(1);
  const Tensor ignored = given == ignore_index;
  const Tensor targets = given.clamp(0, classes - 1);
  const Tensor weights =
      loss.class_weights.defined() ? loss.class_weights : at::ones({classes}, seen.options());
  const Tensor own = at::where(given == targets, weights.index({targets}) * (1.0 - smoothing), NAN);
  const Tensor spread = weights * (smoothing / static_cast<double>(classes));
  Tensor value = -own * log_probabilities.gather(1, targets);
  if (smoothing != 0) value = value - (log_probabilities * spread).sum(1, /*keepdim=*/true);
  losses.copy_(at::where(ignored, 0, value).squeeze(1));
  if (!loss.factors.defined()) return;

  Tensor grad = log_probabilities.exp() * (own + spread.sum()) - spread;
  grad.scatter_add_(1, targets, -own);
  loss.logits.copy_(grad.mul_(slope).mul_(loss.factors.unsqueeze(1)).masked_fill_(ignored, 0));
}

}  // namespace tfp8::portable
