// attention: one call of scaled_dot_product_attention, with one mask for all that hides or biases
// a score.
#include "attention/common.h"

namespace tfp8::attention {
namespace {

// Selects rather than multiplies, which would keep NaN.
Tensor real_only(const Tensor& tensor, const OptionalTensor& keep) {
  return keep ? at::where(keep->unsqueeze(2).unsqueeze(3), tensor, 0) : tensor;
}

// [batch, heads, tokens, width]. Given a strided width, PyTorch would write out all the scores.
Tensor by_head(const Tensor& tensor, const OptionalTensor& keep) {
  const Tensor real = real_only(tensor, keep);
  return (real.sym_stride(3) == 1 ? real : real.contiguous()).transpose(1, 2);
}

// Each token's rank among the real ones, counted from the start or from the end.
Tensor positions(const Tensor& tensor, const OptionalTensor& keep, bool from_end) {
  const c10::SymInt length = tensor.sym_size(1);
  const Tensor real =
      keep ? *keep : at::ones_symint({1, length}, tensor.options().dtype(at::kBool));
  const Tensor rank = real.cumsum(1, at::kInt);
  return from_end ? rank - real.sum(1, true, at::kInt) : rank;
}

// A query sees keys from `before` behind it to `after` ahead; -1 is no limit. `mask` is true where
// it must not look. `same_tail` promises that queries and keys are padded alike, and at the end.
Tensor dense_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const OptionalTensor& query_keep, const OptionalTensor& key_keep,
                       bool same_tail, const OptionalTensor& mask, int64_t before, int64_t after,
                       bool bottom_right, const OptionalTensor& bias, bool scale_bias, double scale,
                       double dropout) {
  check_inputs(query, key, value, query_keep, key_keep);
  check_same_batch(query, key);
  const std::array scores = {query.sym_size(0), query.sym_size(2), query.sym_size(1),
                             key.sym_size(1)};
  check_broadcasts(mask, "attention_mask", scores, query.device());
  check_broadcasts(bias, "core_attention_bias", scores, query.device());
  if (mask) ops::check_dtype(*mask, "attention_mask", at::kBool);

  // The fused kernels' own causal mode needs no mask in memory, and one last query sees every key.
  const bool padded = query_keep || key_keep;
  const bool plain = before < 0 && !mask && !bias;
  const bool is_causal =
      plain && after == 0 && (padded ? same_tail : !bottom_right || scores[2] == scores[3]);
  if (is_causal || (bottom_right && scores[2] == 1)) after = -1;

  Tensor allowed;
  Tensor addend;
  if (key_keep && !is_causal) allowed = key_keep->unsqueeze(1).unsqueeze(1);
  if (mask) allowed = both(allowed, mask->logical_not());
  if (bias) addend = scale_bias ? *bias * scale : *bias;
  if (before >= 0 || after >= 0) {
    const Tensor ahead = (positions(key, key_keep, bottom_right).unsqueeze(1) -
                          positions(query, query_keep, bottom_right).unsqueeze(2))
                             .unsqueeze(1);
    if (before >= 0) allowed = both(allowed, ahead >= -before);
    if (after >= 0) allowed = both(allowed, ahead <= after);
  }

  // A query that may see nothing is let see everything, so that no kernel divides by zero, and its
  // result is then replaced.
  Tensor blind;
  Tensor scores_mask = addend.defined() ? addend.to(query.scalar_type()) : Tensor();
  if (allowed.defined()) {
    blind = allowed.any(-1, true).logical_not();
    const Tensor hidden = at::where(blind, 0, -kInfinity).to(query.scalar_type());
    scores_mask =
        addend.defined() ? at::where(allowed, scores_mask, hidden) : at::where(allowed, 0, hidden);
  }
  if (addend.defined() && query_keep)
    scores_mask = at::where(query_keep->unsqueeze(1).unsqueeze(3), scores_mask, 0);

  Tensor keys = by_head(key, key_keep);
  Tensor values = by_head(value, key_keep);
  while (scores_mask.defined() && scores_mask.dim() < 4) scores_mask = scores_mask.unsqueeze(0);
  // Of a GPU's fused kernels, the one that takes all of these does not take grouped keys.
  const bool ungrouped =
      !query.is_cpu() && (scores_mask.defined() || query.scalar_type() == at::kFloat ||
                          query.sym_size(3) != value.sym_size(3) || query.sym_size(3) > 256 ||
                          (is_causal && scores[2] != scores[3]));
  if (const c10::SymInt group = scores[1] / key.sym_size(2); ungrouped && group != 1) {
    keys = keys.repeat_interleave_symint(group, 1);
    values = values.repeat_interleave_symint(group, 1);
  }
  Tensor out = at::scaled_dot_product_attention(by_head(query, query_keep), keys, values,
                                                ops::optional(scores_mask), dropout, is_causal,
                                                scale, keys.sym_size(1) != scores[1]);
  if (blind.defined()) out = at::where(blind, 0, out);
  return real_only(out.transpose(1, 2), query_keep);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  ops::define_composite<dense_attention>(
      library,
      "attention(Tensor query, Tensor key, Tensor value, Tensor? query_keep, Tensor? key_keep, "
      "bool same_tail, Tensor? mask, int before, int after, bool bottom_right, Tensor? bias, "
      "bool scale_bias, float scale, float dropout) -> Tensor");
}

}  // namespace tfp8::attention
