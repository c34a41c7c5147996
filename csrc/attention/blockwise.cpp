// blockwise_attention: every option in linear memory, by sequence or by block of queries. This file
// prepares the inputs and holds the autograd function.
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include "attention/blocks.h"
#include "layers/transforms.h"

namespace tfp8::attention {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr std::array kSaved = {
    &Problem::query, &Problem::key,  &Problem::value,  &Problem::query_spans, &Problem::key_spans,
    &Problem::mask,  &Problem::bias, &Problem::slopes, &Problem::query_seeds, &Problem::key_seeds};

// The tensors that may need gradients are in `problem` too, but autograd must see them.
struct Blockwise : torch::autograd::Function<Blockwise> {
  static Tensor forward(AutogradContext* context, const Tensor& /*query*/, const Tensor& /*key*/,
                        const Tensor& /*value*/, const OptionalTensor& bias,
                        const OptionalTensor& slopes, const OptionalTensor& sinks,
                        const Problem& problem) {
    Attended result = attend_blocks(problem);
    if (sinks) result = with_sinks(result, *sinks);

    variable_list saved;
    for (const auto member : kSaved) saved.push_back(problem.*member);
    saved.insert(saved.end(), {result.out, result.lse, sinks.value_or(Tensor())});
    context->save_for_backward(saved);
    const auto learns = [](const OptionalTensor& t) { return t && t->requires_grad(); };
    auto& data = context->saved_data;
    data["plan"] = problem.plan.encoded();
    data["scale"] = problem.scale;
    data["dropout"] = problem.dropout;
    data["scores_learn"] = learns(bias) || learns(slopes);
    data["sinks_learn"] = learns(sinks);
    return result.out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    Problem problem{};
    auto next = saved.begin();
    for (const auto member : kSaved) problem.*member = *next++;
    const Attended result{*next++, *next++};
    const Tensor& sinks = *next;
    problem.plan = BlockPlan::decoded(data["plan"].toIntVector());
    problem.scale = data["scale"].toDouble();
    problem.dropout = data["dropout"].toDouble();

    const bool of_scores = data["scores_learn"].toBool();
    const std::vector<Tensor> found = attend_blocks_backward(problem, grads[0], result, of_scores);
    return {found[0],
            found[1],
            found[2],
            of_scores && problem.bias.defined() ? found[3] : Tensor(),
            of_scores && problem.slopes.defined() ? found.back() : Tensor(),
            data["sinks_learn"].toBool() ? sinks_gradient(grads[0], result, sinks) : Tensor(),
            {}};
  }
};

Tensor with_four_dimensions(Tensor tensor) {
  while (tensor.defined() && tensor.dim() < 4) tensor = tensor.unsqueeze(0);
  return tensor;
}

// Moves one side's real tokens to the start of their rows, with their part of the mask and bias.
Compaction compact(const Tensor& keep, std::initializer_list<Tensor*> tensors, Tensor& spans,
                   int64_t scores_dim, Problem& problem) {
  Compaction compaction(keep, Compaction::Within::Row, problem.plan.tokens_first);
  for (Tensor* tensor : tensors) {
    *tensor = compaction.gather(*tensor).unflatten_symint(0, keep.sym_sizes());
  }
  const Tensor lengths = keep.sum(1);
  spans = at::stack(
      {at::arange(keep.sym_size(0), lengths.options()), at::zeros_like(lengths), lengths}, 1);
  for (Tensor* term : {&problem.mask, &problem.bias}) {
    if (!term->defined() || term->sym_size(scores_dim) == 1) continue;
    const Tensor order = keep.to(at::kByte).argsort(/*stable=*/true, 1, /*descending=*/true);
    *term = term->take_along_dim(order.unsqueeze(1).unsqueeze(scores_dim == 2 ? 3 : 2), scores_dim);
  }
  return compaction;
}

Tensor odd_seeds(const Tensor& tensor, size_t dims) {
  return at::randint_symint(INT32_MIN, INT32_MAX, tensor.sym_sizes().slice(0, dims),
                            tensor.options().dtype(at::kInt))
      .bitwise_or(1);
}

// A side has a padding mask `keep`, or `spans` as in Problem, or neither.
Tensor blockwise_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                           const OptionalTensor& query_keep, const OptionalTensor& key_keep,
                           const OptionalTensor& query_spans, const OptionalTensor& key_spans,
                           bool matched, bool by_sequence, bool tokens_first,
                           const OptionalTensor& mask, int64_t before, int64_t after,
                           bool bottom_right, const OptionalTensor& bias, bool scale_bias,
                           const OptionalTensor& alibi_slopes, const OptionalTensor& given_sinks,
                           double scale, double dropout, int64_t engine) {
  check_inputs(query, key, value, query_keep, key_keep);
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, "dropout must be from 0 to 1, not ", dropout);
  TORCH_CHECK_VALUE(!(query_keep && query_spans) && !(key_keep && key_spans),
                    "a side takes a padding mask or spans, not both");
  const OptionalTensor sinks = checked_sinks(given_sinks, query);
  const at::ScalarType wide = at::toOpMathType(query.scalar_type());
  Problem problem{
      .query = query,
      .key = key,
      .value = value,
      .query_spans = query_spans.value_or(Tensor()),
      .key_spans = key_spans.value_or(Tensor()),
      .mask = mask.value_or(Tensor()),
      .bias = bias ? bias->to(wide) : Tensor(),
      .slopes = alibi_slopes ? alibi_slopes->to(wide).unsqueeze(-1).unsqueeze(-1) : Tensor(),
      .query_seeds = {},
      .key_seeds = {},
      .plan = BlockPlan::decoded(
          {before, after, bottom_right, matched, by_sequence, tokens_first, engine}),
      .scale = scale,
      .dropout = dropout};
  check_problem(problem);
  layers::refuse_forward_ad(
      {query, key, value, problem.bias, problem.slopes, sinks.value_or(Tensor())});
  if (bias && scale_bias) problem.bias = problem.bias * scale;
  for (Tensor* term : {&problem.mask, &problem.bias, &problem.slopes}) {
    if (term->defined() && term->is_inference()) *term = term->clone();  // or it could not be saved
    *term = with_four_dimensions(*term);
  }

  std::optional<Compaction> queries;
  if (query_keep) queries = compact(*query_keep, {&problem.query}, problem.query_spans, 2, problem);
  if (key_keep) compact(*key_keep, {&problem.key, &problem.value}, problem.key_spans, 3, problem);
  if (queries) problem.plan.tokens_first = false;

  const c10::SymInt width =
      common_width(query, value, problem.plan.engine == Engine::Efficient ? kAlignment : 1);
  for (Tensor* heads : {&problem.query, &problem.key, &problem.value}) {
    *heads = widened(*heads, width);
  }
  if (dropout > 0) {
    problem.query_seeds = odd_seeds(query, 3);
    problem.key_seeds = odd_seeds(key, 2);
  }

  Tensor out =
      Blockwise::apply(problem.query, problem.key, problem.value, ops::optional(problem.bias),
                       ops::optional(problem.slopes), sinks, problem);
  if (width != value.sym_size(3)) out = out.narrow_symint(3, 0, value.sym_size(3));
  return queries ? queries->restore(out.flatten(0, 1)) : out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  layers::define_layer<blockwise_attention>(
      library,
      "blockwise_attention(Tensor query, Tensor key, Tensor value, Tensor? query_keep, "
      "Tensor? key_keep, Tensor? query_spans, Tensor? key_spans, bool matched, bool by_sequence, "
      "bool tokens_first, Tensor? mask, int before, int after, bool bottom_right, Tensor? bias, "
      "bool scale_bias, Tensor? alibi_slopes, Tensor? sinks, float scale, float dropout, "
      "int engine) -> Tensor");
}

}  // namespace tfp8::attention
