#include "attention/engines.h"

#include <ATen/OpMathType.h>

namespace tfp8::attention {
namespace {

// Matrix products, for what no fused kernel offers: our dropout, and the gradient of the scores.
class Products {
 public:
  explicit Products(const TileInputs& tile)
      : tile_(tile),
        dtype_(at::toOpMathType(tile.query.scalar_type())),
        query_(by_group(tile.query.to(dtype_) * tile.scale)),
        key_(tile.key.to(dtype_)),
        value_(tile.value.to(dtype_)) {}

  Attended forward() const {
    const Tensor weights = scores();
    Tensor top = weights.amax(-1, true);
    // A bias may hide a whole row.
    const Tensor blind = top == -kInfinity;
    top.masked_fill_(blind, 0);
    const Tensor sum = weights.sub_(top).exp_().sum(-1, true).masked_fill_(blind, kInfinity);
    if (tile_.survivors.defined()) weights.mul_(tile_.survivors);
    return {by_head(by_group(weights).matmul(value_)).mul_(tile_.boost / sum),
            (top + sum.log()).squeeze(-1)};
  }

  TileGradients backward(const Tensor& given, const Attended& result) const {
    const Tensor wide = given.to(dtype_);
    const Tensor dots = (wide * result.out).sum(-1, true);
    const Tensor grad = by_group(wide * tile_.boost);
    const Tensor weights = scores().sub_(result.lse.unsqueeze(-1)).exp_();
    // A huge bias on a whole row leaves the log-sum-exp no digits for the sum.
    if (tile_.biased) weights.div_(weights.sum(-1, true).clamp_min_(1));
    const Tensor used = tile_.survivors.defined() ? weights * tile_.survivors : weights;
    const Tensor scores_grad =
        by_head(grad.matmul(value_.mT())).mul_(used).addcmul_(weights, dots, -1);
    return {.query = by_head(by_group(scores_grad).matmul(key_)).mul_(tile_.scale),
            .key = by_group(scores_grad).mT().matmul(query_),
            .value = by_group(used).mT().matmul(grad),
            .scores = scores_grad};
  }

 private:
  // The heads that share a key head become more rows of one matrix.
  Tensor by_group(const Tensor& tensor) const {
    return tensor.reshape({tensor.size(0), tile_.key.size(1), -1, tensor.size(3)});
  }
  Tensor by_head(const Tensor& tensor) const {
    return tensor.reshape({tensor.size(0), tile_.query.size(1), -1, tensor.size(3)});
  }
  Tensor scores() const {
    const Tensor products = by_head(query_.matmul(key_.mT()));
    return tile_.addend.defined() ? products.add_(tile_.addend) : products;
  }

  const TileInputs& tile_;
  at::ScalarType dtype_;
  Tensor query_, key_, value_;
};

// The CPU's kernel broadcasts a mask over every axis but the keys.
OptionalTensor cpu_mask(const TileInputs& tile) {
  if (!tile.addend.defined()) return std::nullopt;
  return tile.addend.expand({-1, -1, tile.query.size(2), tile.key.size(2)}).contiguous();
}

// The GPU's memory-efficient kernel, which is the one that takes FP32 and a bias.
class Efficient {
 public:
  explicit Efficient(const TileInputs& tile)
      : tile_(tile),
        group_(tile.query.size(1) / tile.key.size(1)),
        key_(for_each_head(tile.key)),
        value_(for_each_head(tile.value)) {
    if (!tile.addend.defined()) return;
    // It wants the query's dtype, the scores' full shape and aligned rows.
    const int64_t queries = tile.query.size(2);
    const int64_t keys = tile.key.size(2);
    bias_ = at::empty({tile.addend.size(0), tile.addend.size(1), queries, rounded(keys, 16)},
                      tile.query.options())
                .narrow(3, 0, keys)
                .copy_(tile.addend)
                .expand({tile.query.size(0), tile.query.size(1), queries, keys});
  }

  Attended forward() const {
    const auto [out, lse, seed, offset] = at::_scaled_dot_product_efficient_attention(
        tile_.query, key_, value_, ops::optional(bias_), /*compute_log_sumexp=*/true,
        /*dropout_p=*/0, tile_.causal, tile_.scale);
    return {out, lse.narrow(2, 0, tile_.query.size(2))};
  }

  TileGradients backward(const Tensor& grad, const Attended& result) const {
    const int64_t queries = tile_.query.size(2);
    const Tensor lse =
        at::constant_pad_nd(result.lse, {0, rounded(queries, 32) - queries}, kInfinity);
    const auto dense = [](const Tensor& t) {
      return t.transpose(1, 2).contiguous().transpose(1, 2);
    };
    const Tensor no_seed = at::zeros({}, at::kLong);
    const auto [query, key, value, bias] = at::_scaled_dot_product_efficient_attention_backward(
        dense(grad), tile_.query, key_, value_, bias_, dense(result.out), lse.contiguous(), no_seed,
        no_seed, /*dropout_p=*/0, {true, true, true, false}, tile_.causal, tile_.scale);
    return {query, for_each_group(key), for_each_group(value)};
  }

 private:
  static int64_t rounded(int64_t size, int64_t step) { return (size + step - 1) / step * step; }
  Tensor for_each_head(const Tensor& tensor) const {
    return group_ == 1 ? tensor : tensor.repeat_interleave(group_, 1);
  }
  Tensor for_each_group(const Tensor& grad) const {
    if (group_ == 1) return grad;
    return grad.unflatten(1, {-1, group_}).sum(2, false, at::toOpMathType(grad.scalar_type()));
  }

  const TileInputs& tile_;
  int64_t group_;
  Tensor key_, value_, bias_;
};

}  // namespace

Attended attend_tile(Engine engine, const TileInputs& tile) {
  switch (engine) {
    case Engine::CpuFlash: {
      const auto [out, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
          tile.query, tile.key, tile.value, 0, tile.causal, cpu_mask(tile), tile.scale);
      return {out, lse};
    }
    case Engine::Efficient:
      return Efficient(tile).forward();
    case Engine::Products:
      return Products(tile).forward();
  }
  TORCH_INTERNAL_ASSERT(false);
}

TileGradients tile_gradients(Engine engine, const TileInputs& tile, const Tensor& grad,
                             const Attended& result) {
  switch (engine) {
    case Engine::CpuFlash: {
      const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          grad, tile.query, tile.key, tile.value, result.out, result.lse, 0, tile.causal,
          cpu_mask(tile), tile.scale);
      return {query, key, value};
    }
    case Engine::Efficient:
      return Efficient(tile).backward(grad, result);
    case Engine::Products:
      return Products(tile).backward(grad, result);
  }
  TORCH_INTERNAL_ASSERT(false);
}

}  // namespace tfp8::attention
