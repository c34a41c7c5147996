// A kernel call costs more than a short sequence's arithmetic. So short sequences of like length
// are copied into a padded batch, and share their calls.
#pragma once

#include "attention/tiles.h"

namespace tfp8::attention {

// Moves one side's tokens between [batch, tokens, ...] and a padded [sequences, longest, ...].
class Grid {
 public:
  Grid(const std::vector<Span>& spans, at::Device device);

  // Padding repeats its sequence's last token.
  Tensor gather(const Tensor& tensor) const;
  void scatter(const Tensor& padded, const Tensor& into) const;

  Tensor spans;    // in the padded batch
  Tensor padding;  // [sequences, longest]

 private:
  Tensor rows_, tokens_, real_;
};

struct Bucket {
  Problem problem;
  Grid queries, keys;
};

// Leaves the sequences that it takes empty in `problem`.
std::vector<Bucket> take_short_sequences(Problem& problem);

}  // namespace tfp8::attention
