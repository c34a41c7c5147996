#include "attention/common.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

namespace tfp8::attention {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The gradient of a permutation is its inverse, where index_select's would fill and then add.
struct Permute : torch::autograd::Function<Permute> {
  static Tensor forward(AutogradContext* context, const Tensor& rows, const Tensor& order,
                        const Tensor& inverse) {
    context->save_for_backward({inverse});
    return rows.index_select(0, order);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {grads[0].index_select(0, context->get_saved_variables()[0]), {}, {}};
  }
};

void check_fit(bool fit, const Tensor& query, const Tensor& key) {
  TORCH_CHECK_VALUE(fit, "query ", query.sym_sizes(), " and key ", key.sym_sizes(),
                    " do not fit together as [batch, tokens, heads, width]");
}

}  // namespace

void check_inputs(const Tensor& query, const Tensor& key, const Tensor& value,
                  const OptionalTensor& query_keep, const OptionalTensor& key_keep) {
  ops::check_floating(query, "query");
  check_fit(query.dim() == 4 && key.dim() == 4 && key.sym_size(2) > 0 &&
                query.sym_size(2) % key.sym_size(2) == 0 && query.sym_size(3) == key.sym_size(3),
            query, key);
  TORCH_CHECK_VALUE(
      value.dim() == 4 && key.sym_sizes().slice(0, 3) == value.sym_sizes().slice(0, 3), "key ",
      key.sym_sizes(), " and value ", value.sym_sizes(),
      " do not fit together as [batch, tokens, heads, width]");
  for (const auto& [name, tensor] : {std::pair{"key", key}, std::pair{"value", value}}) {
    ops::check_device(tensor, name, query.device());
    ops::check_dtype(tensor, name, query.scalar_type());
  }
  for (const auto& [keep, tensor] : {std::pair{query_keep, query}, std::pair{key_keep, key}}) {
    if (!keep) continue;
    ops::check_shape(*keep, "the padding mask", tensor.sym_sizes().slice(0, 2), query.device());
    ops::check_dtype(*keep, "the padding mask", at::kBool);
  }
}

void check_same_batch(const Tensor& query, const Tensor& key) {
  check_fit(query.sym_size(0) == key.sym_size(0), query, key);
}

void check_broadcasts(const OptionalTensor& tensor, const char* what, c10::SymIntArrayRef scores,
                      at::Device device) {
  if (!tensor) return;
  ops::check_device(*tensor, what, device);
  bool fits = tensor->dim() <= 4;
  for (int64_t i = 1; fits && i <= tensor->dim(); ++i) {
    fits = tensor->sym_size(-i) == scores[4 - i] || tensor->sym_size(-i) == 1;
  }
  TORCH_CHECK_VALUE(fits, what, " of shape ", tensor->sym_sizes(),
                    " does not broadcast to [batch, heads, queries, keys] = ", scores);
}

Tensor aligned(const Tensor& tensor) {
  const int64_t step = tensor.sym_size(-1) % kAlignment == 0 ? kAlignment : 1;
  bool readable = tensor.sym_stride(-1) == 1 && tensor.sym_storage_offset() % step == 0;
  for (int64_t dim = 0; readable && dim < tensor.dim() - 1; ++dim) {
    readable = tensor.sym_stride(dim) > 0 && tensor.sym_stride(dim) % step == 0;
  }
  return readable ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

Tensor widened(const Tensor& tensor, const c10::SymInt& width) {
  const c10::SymInt missing = width - tensor.sym_size(-1);
  return missing == 0 ? tensor : at::constant_pad_nd_symint(tensor, {0, missing});
}

c10::SymInt common_width(const Tensor& query, const Tensor& value, int64_t multiple) {
  // A model has one width, so tracing loses nothing by fixing it.
  const int64_t widest = std::max(query.sym_size(-1).guard_int(__FILE__, __LINE__),
                                  value.sym_size(-1).guard_int(__FILE__, __LINE__));
  return (widest + multiple - 1) / multiple * multiple;
}

Compaction::Compaction(const Tensor& keep, Within within, bool tokens_first)
    : tokens_first_(tokens_first), keep_(keep) {
  const Tensor places = at::arange(keep.sym_numel(), keep.options().dtype(at::kLong));
  const Tensor real = within == Within::Row ? keep : keep.flatten().unsqueeze(0);
  const Tensor own = places.view_symint(real.sym_sizes());
  const Tensor real_so_far = real.cumsum(1);
  // Padding moves back by the number of real tokens that follow it.
  const Tensor moved =
      at::where(real, own.slice(1, 0, 1) + real_so_far - 1, own + real.sum(1, true) - real_so_far);
  destination_ = flat(moved.reshape_symint(keep.sym_sizes()));
  source_ = at::empty_like(places).scatter(0, destination_, places);
}

Tensor Compaction::flat(const Tensor& tensor) const {
  return (tokens_first_ ? tensor.transpose(0, 1) : tensor).flatten(0, 1);
}

Tensor Compaction::gather(const Tensor& tensor) const {
  return Permute::apply(flat(tensor), source_, destination_);
}

Tensor Compaction::restore(const Tensor& gathered) const {
  const Tensor rows = Permute::apply(gathered, destination_, source_);
  if (!tokens_first_) return rows.unflatten_symint(0, keep_.sym_sizes());
  return rows.unflatten_symint(0, {keep_.sym_size(1), keep_.sym_size(0)}).transpose(0, 1);
}

Attended with_sinks(const Attended& plain, const Tensor& sinks) {
  const Tensor logits = sinks.unsqueeze(1);
  const Tensor share = (plain.lse - logits).sigmoid().transpose(-1, -2).unsqueeze(-1);
  Tensor out = at::empty_like(plain.out);
  at::mul_out(out, plain.out, share);
  return {out, at::logaddexp(plain.lse, logits)};
}

Tensor sinks_gradient(const Tensor& grad, const Attended& sunk, const Tensor& sinks) {
  const Tensor dots = (grad.to(sinks.scalar_type()) * sunk.out).sum(-1).transpose(-1, -2);
  // Selects, since the gradient of padding may hold anything.
  const Tensor terms =
      at::where(sunk.lse == kInfinity, 0, (sinks.unsqueeze(1) - sunk.lse).exp() * dots);
  const Tensor sums = terms.sum(-1);
  return -(sums.dim() == 2 ? sums.sum(0) : sums);
}

OptionalTensor checked_sinks(const OptionalTensor& sinks, const Tensor& query) {
  if (!sinks) return std::nullopt;
  ops::check_shape(*sinks, "softmax_offset", {query.sym_size(2)}, query.device());
  return sinks->to(at::toOpMathType(query.scalar_type()));
}

}  // namespace tfp8::attention
