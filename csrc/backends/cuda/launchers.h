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
void launch_block_cast(const BlockCast& cast, cudaStream_t stream);
void launch_transposition(const Transposition& transposition, cudaStream_t stream);
void launch_produce(const Source& source, void* out, cudaStream_t stream);
void launch_update(const ScaleUpdate& update, cudaStream_t stream);
void launch_norm_stats(const NormStats& norm, cudaStream_t stream);
void launch_norm_backward(const NormBackward& norm, cudaStream_t stream);
void launch_rotation(const Rotation& rotation, cudaStream_t stream);
void launch_residual(const Residual& residual, cudaStream_t stream);

int64_t product_scratch(const Device& device);
Declined launch_product(const Product& product, const Device& device, cublasLtHandle_t handle,
                        cudaStream_t stream);

}  // namespace tfp8::cuda
