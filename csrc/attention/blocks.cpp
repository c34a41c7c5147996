#include "attention/blocks.h"

#include <ATen/OpMathType.h>

#include "attention/buckets.h"
#include "attention/engines.h"

namespace tfp8::attention {
namespace {

// Zeros of [batch, tokens, heads, width], in the caller's order of memory.
Tensor zeros_for(const Tensor& like, bool tokens_first, at::ScalarType dtype) {
  const Tensor ordered = tokens_first ? like.transpose(0, 1) : like;
  const Tensor zeros = at::zeros_symint(ordered.sym_sizes(), like.options().dtype(dtype));
  return tokens_first ? zeros.transpose(0, 1) : zeros;
}

// A tile that takes every row reads padding too, and a mask would not hide NaN.
Tensor readable(const Tensor& tensor, const Tensor& spans, const BlockPlan& plan) {
  if (plan.by_sequence || !spans.defined()) return aligned(tensor);
  const Tensor real = at::arange(tensor.size(1), spans.options()) < spans.narrow(1, 2, 1);
  return aligned(at::where(real.unsqueeze(2).unsqueeze(3), tensor, 0));
}

// Runs `body(tile, inputs, mask)` for each tile.
template <class Body>
void for_each_tile(const Problem& problem, const Body& body) {
  const c10::DeviceGuard device(problem.query.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor query = readable(problem.query, problem.query_spans, problem.plan);
  const Tensor key = readable(problem.key, problem.key_spans, problem.plan);
  const Tensor value = readable(problem.value, problem.key_spans, problem.plan);
  MaskMaker mask_of(problem);
  for (const Tile& tile : tiles_of(problem)) {
    const TileMask& mask = mask_of(tile);
    body(tile,
         TileInputs{.query = tile.of_queries(query).transpose(1, 2),
                    .key = tile.of_keys(key).transpose(1, 2),
                    .value = tile.of_keys(value).transpose(1, 2),
                    .addend = mask.addend,
                    .biased = problem.bias.defined(),
                    .causal = tile.causal,
                    .scale = problem.scale,
                    .survivors = problem.dropout > 0 ? survivors(problem, tile) : Tensor(),
                    .boost = problem.dropout < 1 ? 1 / (1 - problem.dropout) : 0},
         mask);
  }
}

// The log-sum-exp is [batch, heads, tokens].
Attended part_of(const Attended& result, const Tile& tile) {
  return {tile.of_queries(result.out).transpose(1, 2),
          tile.of_queries(result.lse.transpose(1, 2)).transpose(1, 2)};
}

Problem checked(const Tensor& query, const Tensor& key, const Tensor& value,
                const std::array<OptionalTensor, 7>& optional, at::IntArrayRef plan, double scale,
                double dropout) {
  const auto given = [&](size_t index) { return optional.at(index).value_or(Tensor()); };
  Problem problem{query,
                  key,
                  value,
                  given(0),
                  given(1),
                  given(2),
                  given(3),
                  given(4),
                  given(5),
                  given(6),
                  BlockPlan::decoded(plan),
                  scale,
                  dropout};
  check_problem(problem);
  TORCH_CHECK_VALUE(query.sym_size(3) == value.sym_size(3), "value ", value.sym_sizes(),
                    " must be as wide as query ", query.sym_sizes());
  for (const Tensor& tensor : {problem.mask, problem.bias, problem.slopes}) {
    TORCH_CHECK_VALUE(!tensor.defined() || tensor.dim() == 4,
                      "a mask, bias or slopes must have four dimensions, not shape ",
                      tensor.sym_sizes());
  }
  TORCH_CHECK_VALUE(dropout == 0 || (problem.plan.engine == Engine::Products &&
                                     problem.query_seeds.defined() && problem.key_seeds.defined()),
                    "dropout ", dropout, " needs seeds and the engine of products");
  return problem;
}

Attended forward(Problem problem) {
  const Tensor& query = problem.query;
  const Attended result{
      zeros_for(query, problem.plan.tokens_first, query.scalar_type()),
      at::full_symint({query.sym_size(0), query.sym_size(2), query.sym_size(1)}, kInfinity,
                      query.options().dtype(at::toOpMathType(query.scalar_type())))};
  if (query.is_meta()) return result;

  for (const Bucket& bucket : take_short_sequences(problem)) {
    const Attended part = forward(bucket.problem);
    bucket.queries.scatter(part.out, result.out);
    bucket.queries.scatter(part.lse.mT(), result.lse.mT());
  }
  for_each_tile(problem, [&](const Tile& tile, const TileInputs& inputs, const TileMask& hidden) {
    const Attended computed = attend_tile(problem.plan.engine, inputs);
    const Attended part = part_of(result, tile);
    part.out.copy_(computed.out);
    part.lse.copy_(computed.lse);
    if (!hidden.blind.defined()) return;
    part.out.masked_fill_(hidden.blind, 0);
    part.lse.masked_fill_(hidden.blind.squeeze(3), kInfinity);
  });
  return result;
}

std::vector<Tensor> backward(Problem problem, const Tensor& grad, const Attended& given,
                             bool of_scores) {
  const Tensor& query = problem.query;
  if (of_scores) problem.plan.engine = Engine::Products;

  // Many tiles add to a key's gradient, so it is rounded only at the end.
  const at::ScalarType dtype = query.scalar_type();
  const at::ScalarType wide = at::toOpMathType(dtype);
  const Tensor query_grad = zeros_for(query, problem.plan.tokens_first, dtype);
  const Tensor key_grad = zeros_for(problem.key, problem.plan.tokens_first, wide);
  const Tensor value_grad = zeros_for(problem.value, problem.plan.tokens_first, wide);
  const auto sums_for = [&](const Tensor& tensor) {
    return of_scores && tensor.defined()
               ? at::zeros_symint(tensor.sym_sizes(), query.options().dtype(wide))
               : Tensor();
  };
  const Tensor bias_grad = sums_for(problem.bias);
  const Tensor slopes_grad = sums_for(problem.slopes);

  if (!query.is_meta()) {
    for (const Bucket& bucket : of_scores ? std::vector<Bucket>() : take_short_sequences(problem)) {
      const Grid& grid = bucket.queries;
      const Tensor lse =
          grid.gather(given.lse.mT()).masked_fill_(grid.padding.unsqueeze(2), kInfinity);
      const std::vector<Tensor> grads =
          backward(bucket.problem, grid.gather(grad),
                   {grid.gather(given.out), lse.mT().contiguous()}, false);
      grid.scatter(grads[0], query_grad);
      bucket.keys.scatter(grads[1], key_grad);
      bucket.keys.scatter(grads[2], value_grad);
    }
    const Tensor whole_grad = aligned(grad);
    const Attended result{aligned(given.out), given.lse};
    for_each_tile(problem, [&](const Tile& tile, const TileInputs& inputs, const TileMask& hidden) {
      Tensor part = tile.of_queries(whole_grad).transpose(1, 2);
      if (hidden.blind.defined()) part = part.masked_fill(hidden.blind, 0);
      const TileGradients grads =
          tile_gradients(problem.plan.engine, inputs, part, part_of(result, tile));
      tile.of_queries(query_grad).copy_(grads.query.transpose(1, 2));
      tile.of_keys(key_grad).add_(grads.key.transpose(1, 2));
      tile.of_keys(value_grad).add_(grads.value.transpose(1, 2));
      if (bias_grad.defined()) {
        const Tensor sums = tile.of_scores(bias_grad);
        sums.add_(grads.scores.sum_to_size(sums.sizes()));
      }
      if (slopes_grad.defined()) {
        const Tensor sums = tile.of_scores(slopes_grad);
        sums.sub_((grads.scores * hidden.distance).sum_to_size(sums.sizes()));
      }
    });
  }
  std::vector<Tensor> grads{query_grad, key_grad.to(dtype), value_grad.to(dtype)};
  if (bias_grad.defined()) grads.push_back(bias_grad);
  if (slopes_grad.defined()) grads.push_back(slopes_grad);
  return grads;
}

std::tuple<Tensor, Tensor> forward_kernel(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& query_spans,
    const OptionalTensor& key_spans, const OptionalTensor& mask, const OptionalTensor& bias,
    const OptionalTensor& slopes, const OptionalTensor& query_seeds,
    const OptionalTensor& key_seeds, at::IntArrayRef plan, double scale, double dropout) {
  const Problem problem = checked(
      query, key, value, {query_spans, key_spans, mask, bias, slopes, query_seeds, key_seeds}, plan,
      scale, dropout);
  const auto [out, lse] = forward(problem);
  return {out, lse};
}

std::vector<Tensor> backward_kernel(const Tensor& grad, const Tensor& out, const Tensor& lse,
                                    bool of_scores, const Tensor& query, const Tensor& key,
                                    const Tensor& value, const OptionalTensor& query_spans,
                                    const OptionalTensor& key_spans, const OptionalTensor& mask,
                                    const OptionalTensor& bias, const OptionalTensor& slopes,
                                    const OptionalTensor& query_seeds,
                                    const OptionalTensor& key_seeds, at::IntArrayRef plan,
                                    double scale, double dropout) {
  const Problem problem = checked(
      query, key, value, {query_spans, key_spans, mask, bias, slopes, query_seeds, key_seeds}, plan,
      scale, dropout);
  ops::check_shape(grad, "the gradient", query.sym_sizes(), query.device());
  ops::check_shape(out, "the output", query.sym_sizes(), query.device());
  ops::check_shape(lse, "the log-sum-exp",
                   {query.sym_size(0), query.sym_size(2), query.sym_size(1)}, query.device());
  return backward(problem, grad, {out, lse}, of_scores);
}

template <class Operator, class... First>
auto call_with(const Operator& op, const Problem& problem, const First&... first) {
  using ops::optional;
  return op.call(first..., problem.query, problem.key, problem.value, optional(problem.query_spans),
                 optional(problem.key_spans), optional(problem.mask), optional(problem.bias),
                 optional(problem.slopes), optional(problem.query_seeds),
                 optional(problem.key_seeds), problem.plan.encoded(), problem.scale,
                 problem.dropout);
}

}  // namespace

void check_problem(const Problem& problem) {
  const Tensor& query = problem.query;
  check_inputs(query, problem.key, problem.value, std::nullopt, std::nullopt);
  const auto count = [](const Tensor& spans, const Tensor& tensor) {
    if (!spans.defined()) return tensor.sym_size(0);
    ops::check_dtype(spans, "spans", at::kLong);
    TORCH_CHECK_VALUE(spans.dim() == 2 && spans.sym_size(1) == 3,
                      "spans must have shape [sequences, 3], not ", spans.sym_sizes());
    return spans.sym_size(0);
  };
  if (!problem.plan.by_sequence || !problem.query_spans.defined()) {
    check_same_batch(query, problem.key);
  }
  const c10::SymInt sequences = count(problem.query_spans, query);
  const c10::SymInt key_sequences = count(problem.key_spans, problem.key);
  TORCH_CHECK_VALUE(sequences == key_sequences, "there are ", sequences,
                    " sequences of queries, but ", key_sequences, " of keys");

  const std::array scores = {sequences, query.sym_size(2), query.sym_size(1),
                             problem.key.sym_size(1)};
  check_broadcasts(ops::optional(problem.mask), "attention_mask", scores, query.device());
  check_broadcasts(ops::optional(problem.bias), "core_attention_bias", scores, query.device());
  check_broadcasts(ops::optional(problem.slopes), "alibi_slopes", scores, query.device());
  if (problem.mask.defined()) ops::check_dtype(problem.mask, "attention_mask", at::kBool);
}

Attended attend_blocks(const Problem& problem) {
  static const auto op =
      ops::find_operator<decltype(forward_kernel)>("transformer_fp8::attend_blocks");
  const auto [out, lse] = call_with(op, problem);
  return {out, lse};
}

std::vector<Tensor> attend_blocks_backward(const Problem& problem, const Tensor& grad,
                                           const Attended& result, bool of_scores) {
  static const auto op =
      ops::find_operator<decltype(backward_kernel)>("transformer_fp8::attend_blocks_backward");
  return call_with(op, problem, grad, result.out, result.lse, of_scores);
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  const std::string problem =
      "Tensor query, Tensor key, Tensor value, Tensor? query_spans, Tensor? key_spans, "
      "Tensor? mask, Tensor? bias, Tensor? slopes, Tensor? query_seeds, Tensor? key_seeds, "
      "int[] plan, float scale, float dropout";
  ops::define<forward_kernel>(library,
                              ("attend_blocks(" + problem + ") -> (Tensor, Tensor)").c_str());
  ops::define<backward_kernel>(
      library, ("attend_blocks_backward(Tensor grad, Tensor out, Tensor lse, bool of_scores, " +
                problem + ") -> Tensor[]")
                   .c_str());
}

}  // namespace tfp8::attention
