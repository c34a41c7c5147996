// Included ahead of each .cu file, to make it host C++. It cannot see races between blocks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <stdexcept>

#include "card.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __shared__
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline

inline const uint3& threadIdx = host::thread_index;
inline const uint3& blockIdx = host::block_index;
inline const dim3& gridDim = host::grid_size;

#define __expf expf
#define __nv_cvt_float2_to_fp8x2(...) \
  (host::counts.encoded += 2, __nv_cvt_float2_to_fp8x2(__VA_ARGS__))
#define cudaLaunchKernelEx(config, kernel, params) host::launch(*(config), [&] { kernel(params); })

inline void __syncthreads() { host::barrier(); }

inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
  if (mask != 0xFFFFFFFFU) throw std::logic_error("the shim only shuffles whole warps");
  return std::bit_cast<float>(host::shuffle_xor(std::bit_cast<uint32_t>(value), distance));
}

template <class T>
T __ldg(const T* from) {
  const auto address = reinterpret_cast<int64_t>(from);
  if (address % sizeof(T) != 0) throw std::logic_error("misaligned global load");
  if (address >= host::card.watch_begin && address < host::card.watch_end) {
    host::counts.watched_bytes += sizeof(T);
  }
  return *from;
}

inline unsigned atomicMax(unsigned* to, unsigned value) {
  const unsigned old = *to;
  if (value > old) *to = value;
  return old;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __fdividef(float a, float b) { return a / b; }
