// Computes one packet of a Source in registers.
#pragma once

#include "backends/cuda/packet.cuh"
#include "core/source.h"

namespace tfp8::cuda {

// The special-function unit's versions: their error is far below an FP8 step.
struct Math {
  static __device__ __forceinline__ float exp(float x) { return __expf(x); }
  static __device__ __forceinline__ float reciprocal(float x) { return __fdividef(1.0F, x); }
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
    const bool present = source_.has_row(row);
    packet.load(input(present ? row : 0, count_ > 0 ? col_ : 0), present ? count_ : 0);
  }

  __device__ __forceinline__ void finish(int64_t row, const Packet<T>& packet, Values& out) const {
    if constexpr (producer == Producer::Identity) {
#pragma unroll
      for (int i = 0; i < kPacket; ++i) out[i] = packet[i];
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
    if constexpr (producer == Producer::Identity || producer == Producer::Norm) {
      Packet<T> packet;
      fetch(row, packet);
      finish(row, packet, out);
    } else {
#pragma unroll
      for (float& value : out) value = 0;
      if (count_ == 0 || !source_.has_row(row)) return;
      if constexpr (producer == Producer::Activation) {
        activated(input(row, col_), value(row, col_), nullptr, false, 0, count_, out);
      } else {
        differentiate(row, out);
      }
    }
  }

 private:
  __device__ __forceinline__ const T* input(int64_t row, int64_t col) const {
    return static_cast<const T*>(source_.at(row, col));
  }

  __device__ __forceinline__ const T* value(int64_t row, int64_t col) const {
    return source_.gated ? input(row, source_.width + col) : nullptr;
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

  // Gated, the left half is grad * act'(left) * right and the right half is grad * act(left).
  // With a ragged width one packet holds some of each.
  __device__ __forceinline__ void differentiate(int64_t row, Values& out) const {
    const int64_t width = source_.width;
    const int64_t first = source_.first_grad_col() + col_;
    const int split = packet_count(first, width);
    const T* grad = static_cast<const T*>(source_.grad) + row * width;
#pragma unroll 1
    for (int half = split == 0 ? 1 : 0; half < (split < count_ ? 2 : 1); ++half) {
      const bool left = half == 0;
      const int64_t col = left ? first : first - width;
      activated(input(row, col), left ? value(row, col) : nullptr, grad + col, left,
                left ? 0 : split, left ? split : count_, out);
    }
  }

  const Source& source_;
  int64_t col_;
  int count_;
  Values gain_, shift_;
};

// Calls `body.template operator()<T, producer>()`.
template <class Body>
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
    }
  });
}

}  // namespace tfp8::cuda
