// Sixteen neighbouring elements of a row: what one thread turns into a 128-bit FP8 store.
#pragma once

#include <type_traits>

#include "backends/cuda/block.cuh"

namespace tfp8::cuda {

constexpr int kPacket = 16;
using Values = float[kPacket];

__device__ __forceinline__ bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) == 0;
}

// How many of the packet at `col` lie inside a row of `cols`.
__device__ __forceinline__ int packet_count(int64_t col, int64_t cols) {
  return static_cast<int>(larger<int64_t>(0, smaller<int64_t>(kPacket, cols - col)));
}

// Raw bits. Loading and widening are apart so that several loads can be in flight at once.
template <class T>
struct Packet {
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);
  static constexpr int kWords = kPacket / kPerWord;
  uint32_t words[kWords];

  __device__ __forceinline__ void set_quad(int word, uint4 quad) {
    words[word] = quad.x, words[word + 1] = quad.y;
    words[word + 2] = quad.z, words[word + 3] = quad.w;
  }

  // Elements [begin, end) come from memory and the rest are zero.
  __device__ __forceinline__ void load(const T* from, int end, int begin = 0) {
    if (begin == 0 && end == kPacket && is_aligned(from)) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        set_quad(i, __ldg(reinterpret_cast<const uint4*>(from) + i / 4));
      }
      return;
    }
#pragma unroll
    for (uint32_t& word : words) word = 0;
    if (begin >= end) return;
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (i < begin || i >= end) continue;
      if constexpr (kPerWord == 1) {
        words[i] = __ldg(reinterpret_cast<const uint32_t*>(from) + i);
      } else {
        words[i / 2] |= uint32_t{__ldg(reinterpret_cast<const uint16_t*>(from) + i)}
                        << (i % 2 * 16);
      }
    }
  }

  // Likewise for whole, aligned 128-bit quads. With no branch, the loads can stay in flight.
  __device__ __forceinline__ void load_quads(const T* from, int count) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      uint4 quad = {0, 0, 0, 0};
      if (i * kPerWord < count) quad = __ldg(reinterpret_cast<const uint4*>(from) + i / 4);
      set_quad(i, quad);
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t word = words[i / kPerWord];
    if constexpr (kPerWord == 1) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000U);
    } else {
      return __half2float(__half_raw{static_cast<uint16_t>(word >> (i % 2 * 16))});
    }
  }
};

template <class T>
__device__ __forceinline__ void load_values(const T* from, int count, Values& values) {
  Packet<T> packet;
  packet.load(from, count);
#pragma unroll
  for (int i = 0; i < kPacket; ++i) values[i] = packet[i];
}

// An absent vector reads as zeros.
__device__ __forceinline__ void load_vector(Vector vector, int64_t col, int count, Values& values) {
  if (vector.data == nullptr) {
#pragma unroll
    for (float& value : values) value = 0;
  } else if (vector.dtype == Dtype::Float32) {
    load_values(static_cast<const float*>(vector.data) + col, count, values);
  } else if (vector.dtype == Dtype::BFloat16) {
    load_values(static_cast<const __nv_bfloat16*>(vector.data) + col, count, values);
  } else {
    load_values(static_cast<const __half*>(vector.data) + col, count, values);
  }
}

template <class T>
__device__ __forceinline__ uint32_t rounded_bits(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x;
  } else {
    return static_cast<__half_raw>(__float2half_rn(value)).x;
  }
}

// `count` elements must make whole, aligned 128-bit quads.
template <class T>
__device__ __forceinline__ void store_quads(T* to, int count, const Values& values) {
  constexpr int kPerWord = Packet<T>::kPerWord;
  uint32_t words[Packet<T>::kWords] = {};
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    words[i / kPerWord] |= rounded_bits<T>(values[i]) << (i % kPerWord * 16);
  }
#pragma unroll
  for (int i = 0; i < Packet<T>::kWords; i += 4) {
    if (i * kPerWord >= count) continue;
    reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
}

template <class T>
__device__ __forceinline__ void store_values(T* to, int count, const Values& values) {
  if (count == kPacket && is_aligned(to)) return store_quads(to, kPacket, values);
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    if (i < count) to[i] = static_cast<T>(values[i]);
  }
}

}  // namespace tfp8::cuda
