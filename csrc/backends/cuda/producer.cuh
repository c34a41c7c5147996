// Computes one packet of a Source in registers.
#pragma once

#include "backends/cuda/packet.cuh"
#include "core/source.h"

namespace tfp8::cuda {

// The special-function unit's versions: their error is far below an FP8 step. They flush
// subnormals, which __expf and __fdividef spend three instructions each to keep.
struct Math {
  static __device__ __forceinline__ float exp(float x) {
#ifdef __CUDA_ARCH__
    constexpr float kLog2E = 1.442695041F;
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * kLog2E));
    return power;
#else
    return __expf(x);
#endif
  }

  static __device__ __forceinline__ float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
#else
    return __fdividef(1.0F, x);
#endif
  }
};

// Reads the packet at one column from any row. Whatever lies outside the source is zero.
template <class T, Producer producer>
class PacketReader {
 public:
  __device__ __forceinline__ PacketReader(const Source& source, int64_t col)
      : source_(source), col_(col), count_(packet_count(col, source.cols)) {
    if constexpr (producer == Producer::Norm) {
      load_vector(source.gain, col, count_, gain_);
      load_vector(source.shift, col, count_, shift_);
    }
  }

  // Starts the loads of a row, for the producers that read just one packet.
  __device__ __forceinline__ void fetch(int64_t row, Packet<T>& packet) const {
    if constexpr (producer == Producer::Gather) row = source_.token_of(row);
    const bool present = producer == Producer::Gather ? row >= 0 : source_.has_row(row);
    packet.load(input(present ? row : 0, count_ > 0 ? col_ : 0), present ? count_ : 0);
  }

  __device__ __forceinline__ void finish(int64_t row, const Packet<T>& packet, Values& out) const {
    if constexpr (producer == Producer::Identity) {
#pragma unroll
      for (int i = 0; i < kPacket; ++i) out[i] = packet[i];
    } else if constexpr (producer == Producer::Gather) {
      const int count = source_.token_of(row) >= 0 ? count_ : 0;
      const float gain = count > 0 ? source_.gain_of_row(row) : 0;
#pragma unroll
      for (int i = 0; i < kPacket; ++i) out[i] = i < count ? packet[i] * gain : 0;
    } else {
      const int count = source_.has_row(row) ? count_ : 0;
      const RowStats stats = count > 0 ? source_.stats[row] : RowStats{};
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        const float unit = (packet[i] - stats.mean) * stats.rstd;
        out[i] = i < count ? fmaf(unit, gain_[i] + source_.gain_offset, shift_[i]) : 0;
      }
    }
  }

  __device__ __forceinline__ void read(int64_t row, Values& out) const {
    if constexpr (producer != Producer::Activation && producer != Producer::ActivationGrad) {
      Packet<T> packet;
      fetch(row, packet);
      finish(row, packet, out);
    } else {
#pragma unroll
      for (float& value : out) value = 0;
      if (count_ == 0 || !source_.has_row(row)) return;
      activate_runs(row, out);
    }
  }

 private:
  // Where the packet at `col` would start if it all lay in the part of its element `begin`.
  __device__ __forceinline__ const T* input(int64_t row, int64_t col, int begin = 0) const {
    const int64_t line = source_.side_by_side ? col + begin : row;
    const int64_t first = source_.part_begin(line);
    const int64_t index = source_.side_by_side
                              ? row * (source_.part_end(line) - first) + col - first
                              : (row - first) * source_.stride + col;
    return static_cast<const T*>(source_.part_of(line)) + index;
  }

  // Sets out[begin, end) to act(x) or its slope, times whichever factors are given.
  __device__ __forceinline__ void activated(const T* x, const T* factor, const T* grad, bool slope,
                                            int begin, int end, Values& out) const {
    Packet<T> xs, factors, grads;
    xs.load(x, end, begin);
    factors.load(factor, factor == nullptr ? 0 : end, begin);
    grads.load(grad, grad == nullptr ? 0 : end, begin);
    Values result;
    with_activation(source_.activation, [&]<Activation kind>() {
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        const Activated<float> both = activate<Math, kind>(xs[i]);
        result[i] = slope ? both.slope : both.value;
      }
    });
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (factor != nullptr) result[i] *= factors[i];
      if (grad != nullptr) result[i] *= grads[i];
      if (i >= begin && i < end) out[i] = result[i];
    }
  }

  // A gated gradient's left half is grad * act'(left) * right, and its right half grad * act(left).
  // With a ragged width one packet holds a run of each. Parts are whole packets wide, so there a
  // ragged width is off by half a packet, and the middle of any packet may be the end of a part.
  __device__ __forceinline__ void activate_runs(int64_t row, Values& out) const {
    constexpr bool kGradient = producer == Producer::ActivationGrad;
    const int64_t width = source_.width;
    const int64_t first = source_.first_grad_col() + col_;
    const int on_left = kGradient ? packet_count(first, width) : kPacket;
    const int split = source_.side_by_side && width % kPacket != 0 ? kPacket / 2 : on_left;
#pragma unroll 1
    for (int begin = 0; begin < count_;) {
      const int end = begin < split ? smaller(split, count_) : count_;
      const bool left = begin < on_left;
      const int64_t col = first - (left ? 0 : width);
      const T* factor = left && source_.gated ? input(row, width + col, begin) : nullptr;
      const T* grad = kGradient ? static_cast<const T*>(source_.grad) + row * width + col : nullptr;
      activated(input(row, col, begin), factor, grad, kGradient && left, begin, end, out);
      begin = end;
    }
  }

  const Source& source_;
  int64_t col_;
  int count_;
  Values gain_, shift_;
};

// Calls `body.template operator()<T, producer>()`. The cast with one scale never gathers.
template <bool may_gather = true, class Body>
void with_source(const Source& source, Body&& body) {
  with_dtype(source.dtype, [&]<class T>() {
    switch (source.producer) {
      case Producer::Identity:
        return body.template operator()<T, Producer::Identity>();
      case Producer::Norm:
        return body.template operator()<T, Producer::Norm>();
      case Producer::Activation:
        return body.template operator()<T, Producer::Activation>();
      case Producer::ActivationGrad:
        return body.template operator()<T, Producer::ActivationGrad>();
      case Producer::Gather:
        if constexpr (may_gather) body.template operator()<T, Producer::Gather>();
        return;
    }
  });
}

}  // namespace tfp8::cuda
