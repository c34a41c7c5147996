// The two ways to a grouped product. ops.h gives its two forms.
#pragma once

#include "backends/backend.h"
#include "ops/arguments.h"

namespace tfp8::experts {

using ops::Groups;

struct GroupedProduct {
  ProductTensors product;
  Groups groups;
  int64_t rows, cols;  // of the result, or of each expert's
  at::ScalarType dtype;

  bool divides_rows() const { return product.right.data.dim() == 3; }
};

// A product for each expert, from sizes on the host. Without a table they wait for the device.
Tensor product_by_slices(const GroupedProduct& grouped);
Tensor matmul_by_slices(const Tensor& left, const Tensor& right, const Groups& groups);

// PyTorch's grouped products, on sm_90: with row scales, or in BF16. No size is zero.
Tensor borrowed_product(const GroupedProduct& grouped);
Tensor borrowed_matmul(const Tensor& left, const Tensor& right, const Tensor& ends);

// int32 [rows]. Rows after the last group count as the last expert's.
Tensor experts_of_rows(const Tensor& ends, const c10::SymInt& rows);

}  // namespace tfp8::experts
