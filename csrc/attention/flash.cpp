// flash_attention: packed, padded and windowed attention on PyTorch's flash operators. No shape
// here depends on a tensor's values, so nothing waits for the device.
#include <torch/csrc/autograd/custom_function.h>

#include "attention/common.h"
#include "layers/transforms.h"

namespace tfp8::attention {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The queries' or the keys' sequences, as the operators take them.
struct Sequences {
  Tensor bounds;  // cu_seqlens; undefined if each row is one whole sequence
  c10::SymInt longest;
  Tensor written;  // which tokens belong to a sequence; undefined if all do
};

struct Settings {
  Sequences queries, keys;
  Tensor keys_used;
  int64_t before, after;
  double scale, dropout;

  bool causal() const { return before < 0 && after == 0; }
  std::optional<c10::SymInt> limit(int64_t reach) const {
    if (causal() || (before < 0 && after < 0)) return std::nullopt;
    return reach;
  }
};

// The kernels leave the rows outside every sequence uninitialised.
Tensor written_only(const Tensor& tensor, const Tensor& written) {
  return written.defined() ? at::where(written.unsqueeze(1).unsqueeze(2), tensor, 0) : tensor;
}

struct Flash : torch::autograd::Function<Flash> {
  static Tensor forward(AutogradContext* context, const Tensor& query, const Tensor& key,
                        const Tensor& value, const OptionalTensor& sinks, const Settings& call) {
    auto [out, lse, rng_state, unused, debug_mask] = at::_flash_attention_forward_symint(
        query, key, value, ops::optional(call.queries.bounds), ops::optional(call.keys.bounds),
        call.queries.longest, call.keys.longest, call.dropout, call.causal(),
        /*return_debug_mask=*/false, call.scale, call.limit(call.before), call.limit(call.after),
        ops::optional(call.keys_used));
    Attended result{written_only(out, call.queries.written), lse};
    if (sinks) {
      if (call.queries.written.defined()) {
        result.lse = at::where(call.queries.written, lse, kInfinity);
      }
      result = with_sinks(result, *sinks);
    }

    context->save_for_backward({query, key, value, result.out, result.lse, rng_state, unused,
                                sinks.value_or(Tensor()), call.queries.bounds, call.keys.bounds,
                                call.queries.written, call.keys.written});
    auto& data = context->saved_data;
    data["longest_query"] = call.queries.longest;
    data["longest_key"] = call.keys.longest;
    data["before"] = call.before;
    data["after"] = call.after;
    data["scale"] = call.scale;
    data["dropout"] = call.dropout;
    data["sinks_learn"] = sinks && sinks->requires_grad();
    return result.out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    std::array<Tensor, 12> all;
    std::ranges::copy(saved, all.begin());
    const auto& [query, key, value, out, lse, rng_state, unused, sinks, query_bounds, key_bounds,
                 queries_written, keys_written] = all;
    auto& data = context->saved_data;
    const Settings call{.queries = {query_bounds, data["longest_query"].toSymInt(), {}},
                        .keys = {key_bounds, data["longest_key"].toSymInt(), {}},
                        .keys_used = {},
                        .before = data["before"].toInt(),
                        .after = data["after"].toInt(),
                        .scale = data["scale"].toDouble(),
                        .dropout = data["dropout"].toDouble()};

    const auto [query_grad, key_grad, value_grad] = at::_flash_attention_backward_symint(
        aligned(grads[0]), query, key, value, out, lse.contiguous(), query_bounds, key_bounds,
        call.queries.longest, call.keys.longest, call.dropout, call.causal(), rng_state, unused,
        call.scale, call.limit(call.before), call.limit(call.after));
    return {written_only(query_grad, queries_written),
            written_only(key_grad, keys_written),
            written_only(value_grad, keys_written),
            data["sinks_learn"].toBool() ? sinks_gradient(grads[0], {out, lse}, sinks) : Tensor(),
            {}};
  }
};

// Lays one side's sequences end to end.
class Packer {
 public:
  Packer(const Tensor& tensor, const OptionalTensor& keep, const OptionalTensor& bounds,
         c10::SymInt longest, bool gaps, bool tokens_first)
      : rows_(tensor.sym_size(0)), tokens_(tensor.sym_size(1)) {
    const at::TensorOptions integers = tensor.options().dtype(at::kInt);
    if (bounds) {
      TORCH_CHECK_VALUE(bounds->dim() == 1 && rows_ == 1, "bounds of shape ", bounds->sym_sizes(),
                        " do not describe a packed tensor of shape ", tensor.sym_sizes());
      ops::check_device(*bounds, "cu_seqlens", tensor.device());
      sequences.bounds = bounds->to(at::kInt).contiguous();
    } else if (keep) {
      sequences.bounds = at::constant_pad_nd(keep->sum(1).cumsum(0, at::kInt), {1, 0});
    } else {
      sequences.bounds = at::arange(rows_ + 1, integers) * tokens_;
    }
    sequences.longest = bounds ? std::move(longest) : tokens_;
    if (!keep) return;
    if (bounds && !gaps) {
      sequences.written = keep->flatten();
      return;
    }
    // A mask may have holes anywhere, and only the device knows.
    compaction_.emplace(*keep, Compaction::Within::Batch, tokens_first);
    sequences.written = at::arange(rows_ * tokens_, integers) < sequences.bounds.select(0, -1);
  }

  Tensor pack(const Tensor& tensor) const {
    return aligned(compaction_ ? compaction_->gather(tensor) : tensor.flatten(0, 1));
  }
  Tensor unpack(const Tensor& packed) const {
    return compaction_ ? compaction_->restore(packed)
                       : packed.unflatten_symint(0, {rows_, tokens_});
  }

  Sequences sequences;

 private:
  c10::SymInt rows_, tokens_;
  std::optional<Compaction> compaction_;
};

// Gives the rows outside every sequence to further sequences, of queries alone or of keys alone.
// The kernels then write those zeros themselves, which saves a pass over each result.
void cover_all_rows(Sequences& queries, Sequences& keys, const c10::SymInt& query_rows,
                    const c10::SymInt& key_rows) {
  // Backward reserves 128 rows for each sequence, so short ones would cost too much memory.
  constexpr int64_t kShortest = 512, kMostSequences = 65535;
  if (queries.longest < kShortest) return;
  const c10::SymInt length = queries.longest;
  const c10::SymInt pieces = (query_rows.max(key_rows) + length - 1) / length;
  if (queries.bounds.sym_size(0) + pieces * 4 > kMostSequences) return;

  // The queries' edges advance over the first half of these steps, and the keys' over the second.
  const Tensor steps = at::arange(pieces * 2 + 1, queries.bounds.options()) * length;
  const c10::SymInt half = pieces * length;
  const auto cover = [&](Sequences& side, const Tensor& advance, const c10::SymInt& rows) {
    const Tensor first = side.bounds.narrow(0, 0, 1), last = side.bounds.narrow(0, -1, 1);
    side.bounds = at::cat({at::minimum(advance, first).slice(0, 0, -1), side.bounds,
                           (last + advance).clamp_max(rows).slice(0, 1)});
    side.written = Tensor();
  };
  cover(queries, steps, query_rows);
  cover(keys, (steps - half).clamp_min(0), key_rows);
}

// A side with `bounds` is packed into one row, and its `keep` marks the tokens in any sequence.
// With `gaps`, the bounds count only those tokens. `keys_used` says how much of each row of keys is
// real, for inference. The last query faces the last key.
Tensor flash_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const OptionalTensor& query_keep, const OptionalTensor& key_keep,
                       const OptionalTensor& query_bounds, const OptionalTensor& key_bounds,
                       c10::SymInt longest_query, c10::SymInt longest_key, bool gaps,
                       const OptionalTensor& keys_used, bool tokens_first, int64_t before,
                       int64_t after, const OptionalTensor& given_sinks, double scale,
                       double dropout) {
  check_inputs(query, key, value, query_keep, key_keep);
  if (!query_bounds) check_same_batch(query, key);
  const OptionalTensor sinks = checked_sinks(given_sinks, query);
  layers::refuse_forward_ad({query, key, value, sinks.value_or(Tensor())});
  const bool trains =
      at::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() ||
                                     value.requires_grad() || (sinks && sinks->requires_grad()));
  TORCH_CHECK_VALUE(!(keys_used && (trains || key_keep || key_bounds)),
                    "keys_used is for inference on unmasked rows of keys");

  const c10::SymInt width = common_width(query, value, kAlignment);
  const auto narrowed = [&](const Tensor& out) {
    return width == value.sym_size(3) ? out : out.narrow_symint(3, 0, value.sym_size(3));
  };
  const auto limited = [](int64_t reach) { return reach > INT32_MAX / 2 ? -1 : reach; };
  Settings call{.queries = {{}, query.sym_size(1), {}},
                .keys = {{}, key.sym_size(1), {}},
                .keys_used = {},
                .before = limited(before),
                .after = limited(after),
                .scale = scale,
                .dropout = dropout};

  // Whole rows are read in place, whatever their strides.
  const bool whole = !query_keep && !key_keep && !query_bounds && !key_bounds && !keys_used;
  if (whole && query.sym_size(1) <= key.sym_size(1)) {
    const auto ready = [&](const Tensor& tensor) { return aligned(widened(tensor, width)); };
    return narrowed(Flash::apply(ready(query), ready(key), ready(value), sinks, call));
  }

  const Packer queries(query, query_keep, query_bounds, std::move(longest_query), gaps,
                       tokens_first);
  const Packer keys(key, key_keep, key_bounds, longest_key, gaps, tokens_first);
  call.queries = queries.sequences;
  call.keys = keys.sequences;
  const c10::SymInt count = call.queries.bounds.sym_size(0) - 1;
  TORCH_CHECK_VALUE(call.keys.bounds.sym_size(0) - 1 == count, "there are ", count,
                    " sequences of queries, but ", call.keys.bounds.sym_size(0) - 1, " of keys");
  if (keys_used) {
    ops::check_shape(*keys_used, "keys_used", {count}, query.device());
    call.keys_used = keys_used->to(at::kInt).contiguous();
    call.keys.longest = std::move(longest_key);
  }
  // Told that no sequence has two queries, the operator assumes that each has one, and lays the
  // log-sum-exp out in another way. That is its fast path for decoding.
  const bool decodes =
      !trains && !sinks && !query_keep && query.sym_size(0) * query.sym_size(1) == count;
  if (!decodes) call.queries.longest = call.queries.longest.max(2);
  // It takes a window as wide as the longest key sequence for no limit, which is wrong for the
  // first of more queries than that.
  call.keys.longest = call.keys.longest.max(call.queries.longest);
  if (query_bounds && key_bounds && (query_keep || key_keep)) {
    cover_all_rows(call.queries, call.keys, query.sym_size(1), key.sym_size(1));
  }

  return narrowed(queries.unpack(Flash::apply(queries.pack(widened(query, width)),
                                              keys.pack(widened(key, width)),
                                              keys.pack(widened(value, width)), sinks, call)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  layers::define_layer<flash_attention>(
      library,
      "flash_attention(Tensor query, Tensor key, Tensor value, Tensor? query_keep, "
      "Tensor? key_keep, Tensor? query_bounds, Tensor? key_bounds, SymInt longest_query, "
      "SymInt longest_key, bool gaps, Tensor? keys_used, bool tokens_first, int before, "
      "int after, Tensor? sinks, float scale, float dropout) -> Tensor");
}

}  // namespace tfp8::attention
