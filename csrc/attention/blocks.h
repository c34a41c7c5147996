// Attention tile by tile. These two are opaque operators, since their loops depend on the lengths.
#pragma once

#include "attention/tiles.h"

namespace tfp8::attention {

// `mask`, `bias` and `slopes` may have any rank up to four.
void check_problem(const Problem& problem);

Attended attend_blocks(const Problem& problem);

// Those of query, key and value. With `of_scores`, then those of the bias and slopes that exist.
std::vector<Tensor> attend_blocks_backward(const Problem& problem, const Tensor& grad,
                                           const Attended& result, bool of_scores);

}  // namespace tfp8::attention
