// A product's crossing from tensors to pointers.
#pragma once

#include "backends/backend.h"

namespace tfp8 {

// Null for an undefined tensor.
template <class T = void>
T* pointer(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

// From the caching allocator, which ties it to the current stream and to a graph being captured.
inline Tensor scratch_beside(const Tensor& tensor, int64_t bytes) {
  return bytes > 0 ? at::empty({bytes}, tensor.options().dtype(at::kByte)) : Tensor();
}

// The pointers of view() live as long as this object, and `scratch`.
class HeldProduct {
 public:
  HeldProduct(const KernelBackend& kernels, const Tensor& out, const ProductTensors& product,
              const Tensor& scratch);

  const Product& view() const { return view_; }
  // Does what the kernel could not: cuts off the padding, adds the bias, accumulates.
  void finish() const;

 private:
  Operand left_, right_;
  Tensor out_, target_, bias_, late_bias_, staging_;
  bool accumulate_;
  Product view_{};
};

}  // namespace tfp8
