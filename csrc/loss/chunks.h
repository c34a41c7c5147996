// A head and its cross-entropy by chunks of tokens, so that only one chunk's logits ever exist.
#pragma once

#include "core/cross_entropy.h"
#include "loss/head.h"

namespace tfp8::loss {

// `bias` and `class_weights` may be undefined.
struct Problem {
  Tensor input;  // [tokens, width], in the dtype of the products
  Tensor weight, bias, targets, class_weights;
  LossForm form;
  std::vector<int64_t> plan;  // empty for a high-precision head
  int64_t chunk_size;         // zero leaves it to us
  // One operator for a compiler, since the number of chunks depends on the number of tokens.
  bool opaque;
};

struct Solution {
  Tensor losses;  // of each token
  Gradients gradients;
};

// The gradients are those of the losses times `factors`, if `wanted` asks for any: the input's, the
// weight's and the bias's.
Solution by_chunks(const Problem& problem, const Tensor& factors, std::array<bool, 3> wanted);

}  // namespace tfp8::loss
