#include "loss/chunks.h"

#include <ATen/OpMathType.h>

#include "ops/codec.h"
#include "ops/operator.h"

namespace tfp8::loss {
namespace {

// Each chunk reads the weight twice and rewrites its gradient, so a card wants about 2,048 tokens
// of a large vocabulary. A CPU's arithmetic is slower beside its memory, and a quarter will do.
constexpr int64_t kCardChunkBytes = int64_t{512} << 20;
constexpr int64_t kCpuChunkBytes = int64_t{256} << 20;

// Nearly equal chunks, in whole tiles of the products.
int64_t tokens_in_chunk(const Problem& problem) {
  const Tensor& input = problem.input;
  if (problem.chunk_size > 0) return problem.chunk_size;
  const auto size = static_cast<int64_t>(c10::elementSize(wide_logits_dtype(input)));
  const int64_t bytes = input.is_cpu() ? kCpuChunkBytes : kCardChunkBytes;
  const int64_t tiles = std::max<int64_t>(bytes / (size * problem.weight.size(0)) / kBlockSide, 1);
  const int64_t chunks = ceil_div(input.size(0), tiles * kBlockSide);
  return round_up(ceil_div(input.size(0), chunks), kBlockSide);
}

// A card cannot say which without making the host wait.
void check_targets(const Problem& problem) {
  const Tensor& targets = problem.targets;
  const int64_t classes = problem.weight.size(0);
  const Tensor known =
      (targets == problem.form.ignore_index) | ((targets >= 0) & (targets < classes));
  if (!targets.is_cpu() || targets.key_set().has(c10::DispatchKey::Python)) {
    return at::_assert_async(known.all(), "a target is neither a class nor ignore_index");
  }
  TORCH_CHECK_INDEX(known.all().item<bool>(), "target ",
                    targets.masked_select(~known)[0].item<int64_t>(), " is neither one of the ",
                    classes, " classes nor ignore_index (", problem.form.ignore_index, ")");
}

Solution allocate(const Problem& problem, std::array<bool, 3> wanted) {
  const Tensor& input = problem.input;
  const at::TensorOptions wide = input.options().dtype(at::toOpMathType(input.scalar_type()));
  const auto& [of_input, of_weight, of_bias] = wanted;
  return {at::empty_symint({input.sym_size(0)}, wide),
          {of_input ? at::empty_symint(input.sym_sizes(), input.options()) : Tensor(),
           of_weight ? at::empty_symint(problem.weight.sym_sizes(), wide) : Tensor(),
           of_bias ? at::zeros_symint({problem.weight.sym_size(0)}, wide) : Tensor()}};
}

Solution solve(const Problem& problem, const Tensor& factors, std::array<bool, 3> wanted) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Solution solution = allocate(problem, wanted);
  const Gradients& sums = solution.gradients;
  const int64_t tokens = problem.input.size(0);
  if (tokens == 0) {
    if (sums.weight.defined()) sums.weight.zero_();
    return solution;
  }
  check_targets(problem);

  const int64_t size = tokens_in_chunk(problem);
  const Tensor largest = problem.input.slice(0, 0, size);
  const std::unique_ptr<Head> head =
      problem.plan.empty()
          ? wide_head(largest, problem.weight, problem.bias)
          : fp8_head(ops::decode_plan(problem.plan), largest, problem.weight, problem.bias, sums);
  const bool any_wanted = std::ranges::any_of(wanted, std::identity());
  for (int64_t start = 0; start < tokens; start += size) {
    const auto rows = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, start, start + size) : all;
    };
    const Tensor logits = head->logits(rows(problem.input));
    rows(solution.losses)
        .copy_(ops::cross_entropy_rows(logits, rows(problem.targets), problem.class_weights,
                                       any_wanted ? rows(factors) : Tensor(), problem.form));
    if (!any_wanted) continue;
    const Tensor& grad = logits;
    head->backward(grad, {rows(sums.input), sums.weight, {}}, start == 0);
    if (sums.bias.defined()) sums.bias.add_(grad.sum(0, false, sums.bias.scalar_type()));
  }
  return solution;
}

// The losses, and then the gradients that are wanted.
std::vector<Tensor> by_chunks_kernel(const Tensor& input, const Tensor& weight,
                                     const OptionalTensor& bias, const Tensor& targets,
                                     const OptionalTensor& class_weights,
                                     const OptionalTensor& factors, int64_t ignore_index,
                                     double scale, double cap, double smoothing,
                                     at::IntArrayRef plan, int64_t chunk_size,
                                     std::array<bool, 3> wanted) {
  ops::check_matrix(input, "input");
  ops::check_matrix(weight, "the head's weight");
  const Problem problem{input,
                        weight,
                        bias.value_or(Tensor()),
                        targets,
                        class_weights.value_or(Tensor()),
                        {ignore_index, static_cast<float>(scale), static_cast<float>(cap),
                         static_cast<float>(smoothing)},
                        plan.vec(),
                        chunk_size,
                        /*opaque=*/false};
  const auto [losses, gradients] = input.is_meta()
                                       ? allocate(problem, wanted)
                                       : solve(problem, factors.value_or(Tensor()), wanted);
  std::vector<Tensor> results = {losses, gradients.input, gradients.weight, gradients.bias};
  std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
  return results;
}

}  // namespace

Solution by_chunks(const Problem& problem, const Tensor& factors, std::array<bool, 3> wanted) {
  if (!problem.opaque) return solve(problem, factors, wanted);
  static const auto op =
      ops::find_operator<decltype(by_chunks_kernel)>("transformer_fp8::cross_entropy_by_chunks");
  const LossForm& form = problem.form;
  const std::vector<Tensor> results =
      op.call(problem.input, problem.weight, ops::optional(problem.bias), problem.targets,
              ops::optional(problem.class_weights), ops::optional(factors), form.ignore_index,
              form.scale, form.cap, form.smoothing, problem.plan, problem.chunk_size, wanted);
  size_t next = 1;
  const auto take = [&](bool is_wanted) { return is_wanted ? results[next++] : Tensor(); };
  return {results[0], {take(wanted[0]), take(wanted[1]), take(wanted[2])}};
}

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  ops::define<by_chunks_kernel>(
      library,
      "cross_entropy_by_chunks(Tensor input, Tensor weight, Tensor? bias, Tensor targets, "
      "Tensor? class_weights, Tensor? factors, int ignore_index, float scale, float cap, "
      "float smoothing, int[] plan, int chunk_size, bool[3] wanted) -> Tensor[]");
}

}  // namespace tfp8::loss
