// Rotary embedding (rope). A thread turns sixteen pairs of one head, or copies a packet of the
// rest.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

TFP8_INLINE int64_t items_per_head(const Rotation& rotation) {
  return ceil_div(rotation.pairs, kPacket) + ceil_div(rotation.width - 2 * rotation.pairs, kPacket);
}

TFP8_INLINE int64_t item_count(const Rotation& rotation) {
  return rotation.outer * rotation.inner * rotation.heads * items_per_head(rotation);
}

// Leaves the quotient in `index`. 32 bits, because a 64-bit division is a subroutine.
__device__ __forceinline__ int64_t take_digit(uint32_t& index, int64_t base) {
  const uint32_t digit = index % static_cast<uint32_t>(base);
  index /= static_cast<uint32_t>(base);
  return digit;
}

__device__ __forceinline__ void turn(float& a, float& b, float cos, float sin) {
  const float turned = a * cos - b * sin;
  b = b * cos + a * sin;
  a = turned;
}

// The cosines and sines for one channel of sixteen pairs.
struct Angles {
  Values cos, sin;

  __device__ __forceinline__ void load(const Rotation& rotation, int64_t outer, int64_t inner,
                                       int64_t pair, int count, int channel) {
    load_vector(rotation.cos.values,
                rotation.cos.start(outer, inner) + channel * rotation.second_entry() + pair, count,
                cos);
    load_vector(rotation.sin.values,
                rotation.sin.start(outer, inner) + rotation.sine_entry(channel) + pair, count, sin);
#pragma unroll
    for (float& value : sin) value *= rotation.sine_sign();
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) rotation_kernel(const Rotation rotation) {
  uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= item_count(rotation)) return;
  const int64_t pair = take_digit(index, items_per_head(rotation)) * kPacket;
  T* out = static_cast<T*>(rotation.out) + index * rotation.width;
  const int64_t head = take_digit(index, rotation.heads);
  const int64_t inner = take_digit(index, rotation.inner);
  const T* x = static_cast<const T*>(rotation.input) + index * rotation.outer_stride +
               inner * rotation.inner_stride + head * rotation.head_stride;
  Values a, b;
  if (pair >= rotation.pairs) {
    const int64_t col = 2 * rotation.pairs + pair - round_up(rotation.pairs, kPacket);
    load_values(x + col, packet_count(col, rotation.width), a);
    return store_values(out + col, packet_count(col, rotation.width), a);
  }

  const bool interleaved = rotation.form.interleaved;
  const int count = packet_count(pair, rotation.pairs);
  const int64_t first = interleaved ? 2 * pair : pair;
  const int64_t second = interleaved ? first + kPacket : pair + rotation.pairs;
  const int first_count = interleaved ? packet_count(first, 2 * rotation.pairs) : count;
  const int second_count = 2 * count - first_count;
  Angles angles;
  const auto& [cos, sin] = angles;
  load_values(x + first, first_count, a);
  load_values(x + second, second_count, b);
  angles.load(rotation, index, inner, pair, count, 0);
  if (interleaved) {
#pragma unroll
    for (int i = 0; i < kPacket / 2; ++i) {
      turn(a[2 * i], a[2 * i + 1], cos[i], sin[i]);
      turn(b[2 * i], b[2 * i + 1], cos[kPacket / 2 + i], sin[kPacket / 2 + i]);
    }
  } else {
    Values turned;
#pragma unroll
    for (int i = 0; i < kPacket; ++i) turned[i] = a[i] * cos[i] - b[i] * sin[i];
    if (rotation.second_entry() != 0) angles.load(rotation, index, inner, pair, count, 1);
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      b[i] = b[i] * cos[i] + a[i] * sin[i];
      a[i] = turned[i];
    }
  }
  store_values(out + first, first_count, a);
  store_values(out + second, second_count, b);
}

}  // namespace

void launch_rotation(const Rotation& rotation, cudaStream_t stream) {
  // That is 32 billion channels.
  check(item_count(rotation) <= INT32_MAX ? cudaSuccess : cudaErrorInvalidValue,
        "sizing a rotation");
  with_dtype(rotation.dtype, [&]<class T>() {
    launch(rotation_kernel<T>, ceil_div(item_count(rotation), kThreads), 0, stream, rotation);
  });
}

}  // namespace tfp8::cuda
