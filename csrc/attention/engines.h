// One tile's attention on PyTorch's kernels. Here tensors are [batch, heads, tokens, width].
#pragma once

#include "attention/tiles.h"

namespace tfp8::attention {

struct TileInputs {
  Tensor query, key, value;
  Tensor addend;  // may be undefined
  bool biased;    // the addend holds a caller's bias
  bool causal;
  double scale;
  // Only for Engine::Products, and only with dropout.
  Tensor survivors;
  double boost;
};

struct TileGradients {
  Tensor query, key, value;
  Tensor scores = {};  // only from Engine::Products
};

Attended attend_tile(Engine engine, const TileInputs& tile);
TileGradients tile_gradients(Engine engine, const TileInputs& tile, const Tensor& grad,
                             const Attended& result);

}  // namespace tfp8::attention
