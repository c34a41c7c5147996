// What every operator file shares: checks, registration and the crossing from tensors to pointers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/ops.h"

namespace tfp8::ops {

inline bool is_native(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
}

inline Dtype dtype_of(at::ScalarType type, const char* what) {
  TORCH_CHECK_TYPE(is_native(type), what, " must be float32, bfloat16 or float16, not ",
                   c10::getDtypeNames(type).first);
  return type == at::kFloat ? Dtype::Float32 : type == at::kHalf ? Dtype::Float16 : Dtype::BFloat16;
}

template <class Enum>
Enum parse_enum(int64_t value, Enum last, const char* what) {
  TORCH_CHECK_VALUE(value >= 0 && value <= static_cast<int64_t>(last), "unknown ", what, " ",
                    value);
  return static_cast<Enum>(value);
}

inline Format parse_format(int64_t value) { return parse_enum(value, Format::E5M2, "FP8 format"); }

inline Grain parse_grain(int64_t value) { return parse_enum(value, Grain::Micro, "scale grain"); }

inline int parse_margin(int64_t margin) {
  TORCH_CHECK_VALUE(margin >= 0 && margin <= kLargestMargin, "margin must be from 0 to ",
                    kLargestMargin, ", not ", margin);
  return static_cast<int>(margin);
}

inline void check_device(const Tensor& tensor, const char* what, at::Device device) {
  TORCH_CHECK(tensor.device() == device, what, " is on ", tensor.device(),
              " but the other tensors are on ", device);
}

inline void check_dtype(const Tensor& tensor, const char* what, at::ScalarType dtype) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == dtype, what, " must be ",
                   c10::getDtypeNames(dtype).first, ", not ",
                   c10::getDtypeNames(tensor.scalar_type()).first);
}

inline void check_floating(const Tensor& tensor, const char* what) {
  if (tensor.scalar_type() != at::kDouble) dtype_of(tensor.scalar_type(), what);
}

inline void check_matrix(const Tensor& tensor, const char* what) {
  TORCH_CHECK_VALUE(tensor.dim() == 2, what, " must be a matrix, but has shape ",
                    tensor.sym_sizes());
}

inline void check_shape(const Tensor& tensor, const char* what, c10::SymIntArrayRef shape,
                        at::Device device) {
  check_device(tensor, what, device);
  TORCH_CHECK_VALUE(tensor.sym_sizes() == shape, what, " must have shape ", shape, ", not ",
                    tensor.sym_sizes());
}

inline void check_record(const Tensor& record, const char* what, at::Device device) {
  check_shape(record, what, {kRecordSize}, device);
  check_dtype(record, what, at::kFloat);
}

inline c10::SymInt sym_ceil_div(const c10::SymInt& size, int64_t step) {
  return (size + (step - 1)) / step;
}

inline c10::SymInt sym_padded(const c10::SymInt& size, Grain grain = Grain::Tensor) {
  return sym_ceil_div(size, alignment_of(grain)) * alignment_of(grain);
}

// The shape and dtype of a ScaleGrid, from the operand's padded sizes.
inline c10::SymDimVector grid_shape(Grain grain, const c10::SymInt& rows, const c10::SymInt& cols) {
  const c10::SymInt down = sym_ceil_div(rows, kBlockSide);
  const c10::SymInt across = sym_ceil_div(cols, kBlockSide);
  if (grain == Grain::Row) return {rows};
  if (grain == Grain::Block) return {across, rows};
  if (grain == Grain::Tile) return {down, sym_ceil_div(across, 4) * 4};
  return {down, across, 512};
}

inline at::ScalarType grid_dtype(Grain grain) {
  return grain == Grain::Micro ? at::kByte : at::kFloat;
}

inline void check_operand(const Fp8Tensor& operand, const char* what, const c10::SymInt& rows,
                          const c10::SymInt& k, at::Device device) {
  TORCH_CHECK_VALUE(rows >= 0, what, " cannot have ", rows, " rows");
  const Grain grain = operand.grain;
  check_dtype(operand.data, what, at::kByte);
  check_shape(operand.data, what, {sym_padded(rows, grain), k}, device);
  check_dtype(operand.record, "an operand's scales", grid_dtype(grain));
  if (grain != Grain::Tensor) {
    check_shape(operand.record, "an operand's scales",
                grid_shape(grain, sym_padded(rows, grain), k), device);
  } else if (operand.record.dim() == 0) {
    // A stored weight has just the inverse scale, which is how a record starts.
    check_device(operand.record, "an operand's scale", device);
  } else {
    check_record(operand.record, "an operand's scale record", device);
  }
}

// Contiguous and on a 16-byte boundary, as cuBLASLt and the vector loads of a record require.
inline bool is_packed(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

inline Tensor packed(const Tensor& tensor) {
  return !tensor.defined() || is_packed(tensor) ? tensor
                                                : tensor.clone(at::MemoryFormat::Contiguous);
}

// Null for an undefined tensor.
template <class T = void>
T* pointer(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

inline Vector vector_of(const Tensor& tensor, const char* what) {
  if (!tensor.defined()) return {nullptr, Dtype::Float32};
  return {tensor.data_ptr(), dtype_of(tensor.scalar_type(), what)};
}

inline OptionalTensor optional(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

// One function checks, allocates and, unless the tensors are meta tensors, computes.
template <auto kernel>
void define(torch::Library& library, const char* name, const std::string& arguments) {
  library.def((name + arguments).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name,
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(kernel)));
  library.impl(name, torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(kernel)));
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                     torch::autograd::autogradNotImplementedFallback()));
}

// Made of other operators, so that autograd, tracing and inference mode all see those.
template <auto kernel>
void define_composite(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(),
              torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(kernel)),
              {at::Tag::pt2_compliant_tag});
}

}  // namespace tfp8::ops
