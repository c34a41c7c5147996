// The host-side entry to each kernel file.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "core/kernel_backend.h"

namespace tfp8::cuda {

struct Device {
  int index;
  int arch;  // 90 for sm_90
  int multiprocessors;
  size_t cublas_version;
};

// Throws unless `status` is success.
void check(cudaError_t status, const char* what);

int64_t cast_scratch(int64_t rows, int64_t cols, bool column_sums);
void launch_cast(const Cast& cast, const Device& device, cudaStream_t stream);
void launch_halves(const Cast& gate, const Cast& value, const Device& device, cudaStream_t stream);
void launch_block_cast(const BlockCast& cast, cudaStream_t stream);
void launch_transposition(const Transposition& transposition, cudaStream_t stream);
void launch_produce(const Source& source, void* out, cudaStream_t stream);
void launch_update(const ScaleUpdate& update, cudaStream_t stream);
void launch_norm_stats(const NormStats& norm, cudaStream_t stream);
int64_t norm_strips(int64_t rows, int64_t cols, const Device& device);
void launch_norm_backward(const NormBackward& norm, const Device& device, cudaStream_t stream);
void launch_rotation(const Rotation& rotation, cudaStream_t stream);
void launch_residual(const Residual& residual, cudaStream_t stream);
void launch_combination(const Routed& routed, const float* weights, void* out, cudaStream_t stream);
void launch_row_dots(const Routed& routed, const void* tokens, float* out, cudaStream_t stream);
void launch_adam(const AdamRule& rule, std::span<const AdamTensor> tensors, cudaStream_t stream);
void launch_cross_entropy(const CrossEntropy& loss, cudaStream_t stream);

// One operand of a product, and room for its MX form.
struct MxOperand {
  Fp8Operand from;
  int64_t rows;  // that the product reads
  uint8_t* exponents;
  uint8_t* widened;  // [rows, k + 16], or null if `k` is whole blocks
};

struct MxOperands {
  MxOperand left, right;
  int64_t k;
};

// Finishes a product with row scales from its unscaled sums, which may lie in its output.
struct RowScaling {
  Product product;
  const void* sums;
  Dtype sums_dtype;  // FP32, or the product's
};

void launch_mx_restatement(const MxOperands& operands, cudaStream_t stream);
void launch_row_scaling(const RowScaling& scaling, cudaStream_t stream);

int64_t product_scratch(const Device& device);
int64_t product_staging(const Product& product, const Device& device);
bool product_pads_rows(Grain grain, const Device& device);
// For scales that the library takes as they are. Null ones mean 1.
Declined run_cublaslt(const Product& product, const Device& device, cublasLtHandle_t handle,
                      cudaStream_t stream);
Declined launch_product(const Product& product, const Device& device, cublasLtHandle_t handle,
                        cudaStream_t stream);

}  // namespace tfp8::cuda
