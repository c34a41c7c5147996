// PyTorch's functional collectives, which torch.compile traces. They record no gradient.
#pragma once

#include <string>

#include "backends/operand.h"

namespace tfp8::distributed {

// A collective that has begun. With NCCL, waiting orders streams, and the host goes on.
class Pending {
 public:
  Pending() = default;
  explicit Pending(Tensor result) : result_(std::move(result)) {}

  // Undefined if nothing had begun.
  Tensor wait() const;

 private:
  Tensor result_;
};

struct Group {
  std::string name;
  int64_t size, rank;

  static Group named(std::string_view name);

  // These two may overwrite their argument.
  Pending sum(const Tensor& scratch) const;
  Pending max(const Tensor& scratch) const;

  // These three split or join the first axis.
  Pending gather(const Tensor& part) const;
  Pending sum_and_scatter(const Tensor& whole) const;
  Pending all_to_all(const Tensor& parts) const;
};

}  // namespace tfp8::distributed
