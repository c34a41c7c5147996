#include "attention/buckets.h"

#include <bit>
#include <map>

namespace tfp8::attention {
namespace {

// Fewer sequences would not repay the copies.
constexpr size_t kFewest = 8;

Tensor as_tensor(const std::vector<Span>& spans) {
  std::vector<int64_t> values;
  for (const Span& span : spans) values.insert(values.end(), {span.row, span.first, span.length});
  return at::tensor(values, at::kLong).view({-1, 3});
}

std::vector<Span> take(std::vector<Span>& spans, const std::vector<int64_t>& members) {
  std::vector<Span> taken;
  for (const int64_t member : members) {
    taken.push_back(spans[member]);
    spans[member].length = 0;
  }
  return taken;
}

Problem gathered(Problem problem, const Grid& queries, const Grid& keys,
                 const std::vector<int64_t>& members) {
  for (Tensor* tensor : {&problem.query, &problem.query_seeds}) {
    if (tensor->defined()) *tensor = queries.gather(*tensor);
  }
  for (Tensor* tensor : {&problem.key, &problem.value, &problem.key_seeds}) {
    if (tensor->defined()) *tensor = keys.gather(*tensor);
  }
  if (problem.slopes.defined() && problem.slopes.size(0) > 1) {
    const Tensor rows = at::tensor(members, at::kLong).to(problem.slopes.device(), at::kLong, true);
    problem.slopes = problem.slopes.index_select(0, rows);
  }
  problem.query_spans = queries.spans;
  problem.key_spans = keys.spans;
  problem.plan.by_sequence = problem.plan.tokens_first = false;
  return problem;
}

}  // namespace

Grid::Grid(const std::vector<Span>& given, at::Device device) {
  const auto moved = [&](const Tensor& tensor) {
    return tensor.to(device, tensor.scalar_type(), /*non_blocking=*/true);
  };
  const Tensor table = as_tensor(given);
  const Tensor lengths = table.narrow(1, 2, 1);
  const Tensor steps = at::arange(lengths.max().item<int64_t>(), table.options());
  const Tensor rows = at::arange(table.size(0), table.options()).unsqueeze(1);
  spans = moved(at::cat({rows, at::zeros_like(rows), lengths}, 1));
  padding = moved(steps >= lengths);
  rows_ = moved(table.narrow(1, 0, 1).repeat({1, steps.size(0)}));
  tokens_ = moved(table.narrow(1, 1, 1) + at::minimum(steps, lengths - 1));
  real_ = moved((steps < lengths).flatten().nonzero().flatten());
}

Tensor Grid::gather(const Tensor& tensor) const { return tensor.index({rows_, tokens_}); }

void Grid::scatter(const Tensor& padded, const Tensor& into) const {
  const auto real = [&](const Tensor& grid) { return grid.flatten(0, 1).index_select(0, real_); };
  into.index_put_(c10::List<OptionalTensor>{real(rows_), real(tokens_)},
                  real(padded).to(into.scalar_type()));
}

std::vector<Bucket> take_short_sequences(Problem& problem) {
  const bool ragged = problem.query_spans.defined() || problem.key_spans.defined();
  if (!problem.plan.by_sequence || !ragged || problem.mask.defined() || problem.bias.defined()) {
    return {};
  }
  std::vector<Span> queries = read_spans(problem.query_spans, problem.query);
  std::vector<Span> keys = read_spans(problem.key_spans, problem.key);
  const int64_t longest = problem.query.is_cpu() ? 32 : 512;
  std::map<uint64_t, std::vector<int64_t>> by_length;
  for (int64_t i = 0; i < std::ssize(queries); ++i) {
    const auto [shorter, longer] = std::minmax(queries[i].length, keys[i].length);
    if (shorter > 0 && longer <= longest) {
      by_length[std::bit_ceil<uint64_t>(std::max<int64_t>(longer, longest / 8))].push_back(i);
    }
  }

  std::vector<Bucket> buckets;
  for (const auto& [length, members] : by_length) {
    if (members.size() < kFewest) continue;
    const Grid of_queries(take(queries, members), problem.query.device());
    const Grid of_keys(take(keys, members), problem.query.device());
    buckets.push_back({gathered(problem, of_queries, of_keys, members), of_queries, of_keys});
  }
  problem.query_spans = as_tensor(queries);
  problem.key_spans = as_tensor(keys);
  return buckets;
}

}  // namespace tfp8::attention
