// Matrix products (gemms) in high precision.
#pragma once

#include "backends/operand.h"

namespace tfp8::ops {

inline bool cpu_multiplies_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Most CPUs multiply 16-bit matrices many times slower than they widen them.
inline bool widens(const Tensor& tensor) {
  const bool native = tensor.scalar_type() == at::kBFloat16 && cpu_multiplies_bf16();
  return tensor.is_cpu() && tensor.element_size() == 2 && !native;
}

inline Tensor multiplied(const Tensor& left, const Tensor& right) {
  if (!widens(left)) return left.mm(right);
  return left.to(at::kFloat).mm(right.to(at::kFloat)).to(left.scalar_type());
}

}  // namespace tfp8::ops
