// The dtypes and the alignment that kernels can read.
#pragma once

#include "backends/operand.h"

namespace tfp8 {

inline bool is_native(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
}

inline Dtype dtype_of(at::ScalarType type, const char* what) {
  TORCH_CHECK_TYPE(is_native(type), what, " must be float32, bfloat16 or float16, not ",
                   c10::getDtypeNames(type).first);
  return type == at::kFloat ? Dtype::Float32 : type == at::kHalf ? Dtype::Float16 : Dtype::BFloat16;
}

// Contiguous and on a 16-byte boundary, as cuBLASLt and the vector loads of a record require.
inline bool is_packed(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// The same for each row of a matrix of bytes, with gaps between them.
inline bool has_aligned_rows(const Tensor& bytes) {
  return bytes.stride(-1) == 1 && bytes.stride(-2) >= bytes.size(-1) &&
         bytes.stride(-2) % 16 == 0 &&
         reinterpret_cast<uintptr_t>(bytes.const_data_ptr()) % 16 == 0;
}

inline Tensor packed(const Tensor& tensor) {
  return !tensor.defined() || is_packed(tensor) ? tensor
                                                : tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace tfp8
