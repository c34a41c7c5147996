// The self-test of PyTorch's flash attention operators. They are private, and we rely on more than
// their schemas say: the diagonal's corner, the window's edges, and what an empty sequence gives.
#include <limits>
#include <numeric>

#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

constexpr int64_t kHeads = 4, kKeyHeads = 2, kWidth = 16;
constexpr double kScale = 0.5;  // not the default
constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Lengths = std::vector<int64_t>;

enum class Form {
  Packed,
  Rows,   // [batch, tokens, heads, width], with no offsets
  Cache,  // one query for each sequence, and no backward
};

struct Case {
  const char* name;
  Form form;
  at::ScalarType dtype;
  Lengths queries, keys;
  int64_t before, after;  // -1 is no limit
  // In a cache, only the first keys of each sequence count.
  Lengths used_keys = {};
};

int64_t sum_of(const Lengths& lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
}

// Eighths from -1 to 1, which are exact in 16 bits. The user's generator is left alone.
Tensor scattered(int64_t tokens, int64_t heads, int64_t salt) {
  const Tensor index = at::arange(tokens * heads * kWidth, at::kLong) + salt;
  const Tensor mixed = (index * index * index).remainder(65521).remainder(17);
  return ((mixed.to(at::kDouble) - 8) / 8).view({tokens, heads, kWidth});
}

Tensor offsets_of(const Lengths& lengths) {
  return at::constant_pad_nd(at::tensor(lengths).cumsum(0, at::kInt), {1, 0});
}

// [queries, keys] over all the sequences. The last query of each faces its last key.
Tensor visible_pairs(const Case& test) {
  std::vector<Tensor> blocks;
  for (size_t i = 0; i < test.queries.size(); ++i) {
    const int64_t used = test.used_keys.empty() ? test.keys[i] : test.used_keys[i];
    Tensor seen = at::ones({test.queries[i], used}, at::kBool);
    if (test.after >= 0) seen = seen.tril(used - test.queries[i] + test.after);
    if (test.before >= 0) seen = seen.triu(used - test.queries[i] - test.before);
    blocks.push_back(at::constant_pad_nd(seen, {0, test.keys[i] - used}));
  }
  return at::block_diag(blocks);
}

struct Results {
  Tensor out, logsumexp;
  std::vector<Tensor> grads;
};

Results by_definition(const Case& test, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& grad) {
  const auto by_head = [](const Tensor& tensor) {
    return tensor.repeat_interleave(kHeads / tensor.size(1), 1).transpose(0, 1);
  };
  const auto over_groups = [](const Tensor& tensor) {
    return tensor.unflatten(0, {kKeyHeads, kHeads / kKeyHeads}).sum(1).transpose(0, 1);
  };
  const Tensor q = by_head(query), k = by_head(key), v = by_head(value), g = by_head(grad);
  const Tensor scores = at::where(visible_pairs(test), q.bmm(k.mT()) * kScale, -kInfinity);
  const Tensor weights = scores.softmax(-1).nan_to_num(0);  // for a query that sees no key
  const Tensor out = weights.bmm(v);
  const Tensor grad_scores = weights * (g.bmm(v.mT()) - (g * out).sum(-1, true)) * kScale;
  return {out.transpose(0, 1),
          scores.logsumexp(-1),
          {grad_scores.bmm(k).transpose(0, 1), over_groups(grad_scores.mT().bmm(q)),
           over_groups(weights.mT().bmm(g))}};
}

Results by_flash(const Case& test, const Tensor& query, const Tensor& key, const Tensor& value,
                 const Tensor& grad) {
  const auto integers = [&](const Tensor& values) { return values.to(query.device(), at::kInt); };
  const auto offsets = [&](const Lengths& lengths) {
    return test.form == Form::Rows ? Tensor() : integers(offsets_of(lengths));
  };
  const auto shaped = [&](const Tensor& tokens) {
    return test.form == Form::Rows ? tokens.unflatten(0, {std::ssize(test.keys), -1}) : tokens;
  };
  const Tensor q = shaped(query), k = shaped(key), v = shaped(value);
  const Tensor query_offsets = offsets(test.queries), key_offsets = offsets(test.keys);
  // Loose bounds, as ours are when the lengths stay on the device.
  const int64_t most_queries = test.form == Form::Cache ? 1 : q.size(-3), most_keys = k.size(-3);
  const bool causal = test.before < 0 && test.after == 0;
  const auto side = [&](int64_t reach) {
    return causal || reach < 0 ? std::nullopt : std::optional(reach);
  };

  const auto [out, logsumexp, rng_state, unused, debug_mask] = at::_flash_attention_forward(
      q, k, v, optional(query_offsets), optional(key_offsets), most_queries, most_keys, 0, causal,
      false, kScale, side(test.before), side(test.after),
      test.form == Form::Cache ? OptionalTensor(integers(at::tensor(test.used_keys)))
                               : std::nullopt);
  // Decoding lays the log-sum-exp out in a way of its own, and we never read it.
  if (test.form == Form::Cache) return {out, {}, {}};
  const auto [grad_query, grad_key, grad_value] = at::_flash_attention_backward(
      shaped(grad), q, k, v, out, logsumexp, query_offsets, key_offsets, most_queries, most_keys, 0,
      causal, rng_state, unused, kScale, side(test.before), side(test.after));
  const auto flat = [](const Tensor& tensor) { return tensor.flatten(0, -3); };
  return {flat(out),
          test.form == Form::Rows ? logsumexp.transpose(0, 1).flatten(1) : logsumexp,
          {flat(grad_query), flat(grad_key), flat(grad_value)}};
}

// Room for eight roundings to BF16 of the largest value. One key too many or too few is off by
// several times that, and NaN fails.
bool is_near(const Tensor& actual, const Tensor& expected) {
  return actual.sizes() == expected.sizes() &&
         ((actual.cpu() - expected).abs() <= expected.abs().max() / 32).all().item<bool>();
}

// A query that sees no key may have either infinity.
bool is_logsumexp(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return false;
  const Tensor found = actual.cpu();
  return at::where(expected.isinf(), found.isinf(), (found - expected).abs() < 1e-2)
      .all()
      .item<bool>();
}

const char* wrong_part(const Case& test, c10::Device device) {
  const int64_t queries = sum_of(test.queries), keys = sum_of(test.keys);
  const Tensor query = scattered(queries, kHeads, 100), grad = scattered(queries, kHeads, 20000);
  // Keys and values are slices of one tensor, as a fused projection leaves them.
  const Tensor both = scattered(keys, 2 * kKeyHeads, 40000);
  const auto on_device = [&](const Tensor& values) { return values.to(device, test.dtype); };
  const std::vector<Tensor> exact = both.chunk(2, 1), narrow = on_device(both).chunk(2, 1);

  const Results expected = by_definition(test, query, exact[0], exact[1], grad);
  const Results actual = by_flash(test, on_device(query), narrow[0], narrow[1], on_device(grad));
  if (!is_near(actual.out, expected.out)) return "output";
  if (test.form == Form::Cache) return nullptr;
  if (!is_logsumexp(actual.logsumexp, expected.logsumexp)) return "log-sum-exp";
  for (size_t i = 0; i < actual.grads.size(); ++i) {
    if (!is_near(actual.grads[i], expected.grads[i])) return "gradient";
  }
  return nullptr;
}

}  // namespace

std::string probe_flash_attention(c10::Device device) {
  // One sequence is longer than a tile, one has no queries and one has no keys.
  const Lengths queries = {131, 0, 5, 3, 9}, keys = {131, 4, 12, 0, 6};
  const std::array<Case, 6> cases = {{
      {"packed sequences", Form::Packed, at::kHalf, {7, 0, 5, 3}, {7, 4, 12, 0}, -1, -1},
      {"a causal mask", Form::Packed, at::kBFloat16, queries, keys, -1, 0},
      {"a causal window", Form::Packed, at::kBFloat16, queries, keys, 3, 0},
      {"a window to both sides", Form::Packed, at::kHalf, {20, 5}, {20, 12}, 2, 1},
      {"a window over whole rows", Form::Rows, at::kBFloat16, {9, 9}, {14, 14}, 3, 0},
      {"a cache", Form::Cache, at::kBFloat16, {1, 1, 1}, {16, 16, 16}, -1, -1, {3, 16, 1}},
  }};
  for (const Case& test : cases) {
    if (const char* part = wrong_part(test, device)) {
      return c10::str("with ", test.name, ", its ", part, " was wrong");
    }
  }
  return "";
}

}  // namespace tfp8::ops
