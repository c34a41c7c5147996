// Launching a kernel, and cooperation inside one block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "backends/cuda/launchers.h"

namespace tfp8::cuda {

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

#ifdef __CUDA_ARCH__
constexpr int kCompiledArch = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledArch = 0;
#endif

extern __shared__ uint4 shared_memory[];

template <class Layout>
__device__ __forceinline__ Layout& shared() {
  return *reinterpret_cast<Layout*>(shared_memory);
}

template <class Params>
void launch(void (*kernel)(Params), int64_t blocks, size_t shared_bytes, cudaStream_t stream,
            const Params& params, int threads = kThreads) {
  if (blocks == 0) return;
  check(blocks <= INT32_MAX ? cudaSuccess : cudaErrorInvalidConfiguration, "sizing a grid");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

// Calls `body.template operator()<T>()` with the element type.
template <class Body>
void with_dtype(Dtype dtype, Body&& body) {
  if (dtype == Dtype::Float32) return body.template operator()<float>();
  if (dtype == Dtype::BFloat16) return body.template operator()<__nv_bfloat16>();
  body.template operator()<__half>();
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

// The least power of two that gives each of `items` a lane, up to a warp.
inline int lanes_for(int64_t items) {
  int lanes = 1;
  while (lanes < items && lanes < kWarpSize) lanes *= 2;
  return lanes;
}

// Over each group of `lanes` neighbours, a power of two. The whole warp must take part.
__device__ __forceinline__ float lanes_sum(float value, int lanes) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const float other = __shfl_xor_sync(kWholeWarp, value, distance);
    if (distance < lanes) value += other;
  }
  return value;
}

// Every thread gets the result. `slots` must not be in use by an earlier call.
__device__ __forceinline__ float block_max(float value, float (&slots)[kWarps]) {
  value = warp_max(value);
  if (threadIdx.x % kWarpSize == 0) slots[threadIdx.x / kWarpSize] = value;
  __syncthreads();
#pragma unroll
  for (const float slot : slots) value = fmaxf(value, slot);
  return value;
}

}  // namespace tfp8::cuda
