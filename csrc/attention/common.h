// What the attention routes share. Tensors are [batch, tokens, heads, width].
#pragma once

#include <limits>

#include "ops/operator.h"

namespace tfp8::attention {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// `keep` is [batch, tokens], and true at real tokens.
void check_inputs(const Tensor& query, const Tensor& key, const Tensor& value,
                  const OptionalTensor& query_keep, const OptionalTensor& key_keep);
void check_same_batch(const Tensor& query, const Tensor& key);
void check_broadcasts(const OptionalTensor& tensor, const char* what, c10::SymIntArrayRef scores,
                      at::Device device);

// `allowed` may be undefined, for a mask that hides nothing yet.
inline Tensor both(const Tensor& allowed, const Tensor& also) {
  return allowed.defined() ? allowed & also : also;
}

// A GPU's fused kernels read 16 bytes at a time.
constexpr int64_t kAlignment = 8;
// Copies only if the kernels could not read it where it is.
Tensor aligned(const Tensor& tensor);
// Pads each head with zeros, which change no score, since the kernels want one width.
Tensor widened(const Tensor& tensor, const c10::SymInt& width);
c10::SymInt common_width(const Tensor& query, const Tensor& value, int64_t multiple);

// Moves padding out of the way with static shapes: a permutation of all the batch's tokens.
class Compaction {
 public:
  enum class Within { Row, Batch };
  // `tokens_first` says that memory is ordered [tokens, batch].
  Compaction(const Tensor& keep, Within within, bool tokens_first);

  // Gives [batch * tokens, heads, width], with real tokens first and in order.
  Tensor gather(const Tensor& tensor) const;
  Tensor restore(const Tensor& gathered) const;

 private:
  Tensor flat(const Tensor& tensor) const;

  bool tokens_first_;
  Tensor keep_, source_, destination_;
};

struct Attended {
  Tensor out;  // [..., tokens, heads, width]
  Tensor lse;  // the log-sum-exp, [..., heads, tokens]; +inf where a query sees nothing
};

// A sink is one more score in each softmax, with no value. Given these results, an ordinary
// backward kernel gives the right gradients.
Attended with_sinks(const Attended& plain, const Tensor& sinks);
Tensor sinks_gradient(const Tensor& grad, const Attended& sunk, const Tensor& sinks);
// In the log-sum-exp's dtype.
OptionalTensor checked_sinks(const OptionalTensor& sinks, const Tensor& query);

}  // namespace tfp8::attention
