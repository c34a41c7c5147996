// A packet of memory that the kernel also writes, and so must not read through the read-only cache.
#pragma once

#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {

template <int size>
using Unsigned =
    std::conditional_t<size == 1, uint8_t, std::conditional_t<size == 2, uint16_t, uint32_t>>;

// Sixteen elements of `size` bytes, as raw bits.
template <int size>
struct Bits {
  static constexpr int kPerWord = 4 / size;
  static constexpr int kWords = kPacket / kPerWord;
  uint32_t words[kWords] = {};

  __device__ __forceinline__ uint32_t operator[](int i) const {
    return static_cast<Unsigned<size>>(words[i / kPerWord] >> (i % kPerWord * 8 * size));
  }
  // The element must still be zero, and `bits` must fit it.
  __device__ __forceinline__ void set(int i, uint32_t bits) {
    words[i / kPerWord] |= bits << (i % kPerWord * 8 * size);
  }

  // Elements from `count` on stay zero. `whole` says that there are none, and `base` is aligned.
  __device__ __forceinline__ void load(const void* base, int64_t first, int count, bool whole) {
    const auto* from = static_cast<const Unsigned<size>*>(base) + first;
    if (whole) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 quad = reinterpret_cast<const uint4*>(from)[i / 4];
        words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (i < count) set(i, from[i]);
    }
  }

  __device__ __forceinline__ void store(void* base, int64_t first, int count, bool whole) const {
    auto* to = static_cast<Unsigned<size>*>(base) + first;
    if (whole) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (i < count) to[i] = (*this)[i];
    }
  }
};

template <class T>
__device__ __forceinline__ float widened(uint32_t bits) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__half_raw{static_cast<uint16_t>(bits)});
  } else {
    return __uint_as_float(bits << (32 - 8 * sizeof(T)));
  }
}

}  // namespace tfp8::cuda
