// Reads a 16-bit source whose packets are all whole and aligned, with its formula fixed at compile
// time. A packet outside the source, or in a row that `keep` drops, is not loaded and gives zeros.
// So ragged edges cost nothing for each element.
#pragma once

#include "backends/cuda/tile.cuh"

namespace tfp8::cuda {

template <Producer producer, Activation activation = Activation::Gelu, bool gated = false,
          class T = __nv_bfloat16>
struct Formula {
  using Element = T;
  static constexpr Producer kProducer = producer;
  static constexpr Activation kActivation = activation;
  static constexpr bool kGated = gated;
  static constexpr bool kGradient = producer == Producer::ActivationGrad;
  // A gated gradient gives the gate's half and the value's from one read.
  static constexpr int kResults = kGradient && gated ? 2 : 1;
  // Only a gradient is summed, for a bias.
  static constexpr bool kMaySum = kGradient || producer == Producer::Identity;
  static_assert(activation != Activation::Sigmoid, "absent packets need act(0) to be 0");
};

// A matrix in memory, and where in x it starts. Sizes have 32 bits, which halves the addressing.
struct Part {
  const void* data;
  uint32_t row, col, stride;
};

struct AlignedSource {
  Part parts[kMaxParts];  // an unused one starts past the last row
  uint32_t rows, width;   // of each result
};

template <class T>
__device__ __forceinline__ Packet<T> load_packet(const T* from, bool present) {
  Packet<T> packet;
  packet.load_quads(from, present ? kPacket : 0);
  return packet;
}

// One thread's rows of a tile.
template <class F>
class AlignedReader {
 public:
  using T = typename F::Element;

  struct Row {
    Packet<T> x, value, grad;
    RowStats stats;
  };

  __device__ __forceinline__ AlignedReader(const Source& source, const AlignedSource& aligned,
                                           uint32_t row, uint32_t col)
      : x_(locate(aligned, row, col)) {
    const bool inside = col < aligned.width;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) present_[r] = inside && row + r < aligned.rows;
    if (source.keep != nullptr) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        present_[r] = present_[r] && (source.keep + row)[r] != 0;
    }
    if constexpr (F::kGated) value_ = locate(aligned, row, aligned.width + col);
    if constexpr (F::kGradient) {
      grad_ = {static_cast<const T*>(source.grad) + uint64_t{row} * aligned.width + col,
               aligned.width};
    }
    if constexpr (F::kProducer == Producer::Norm) {
      stats_ = source.stats + row;
      load_whole_vector(source.gain, inside ? col : 0, gain_);
      load_whole_vector(source.shift, inside ? col : 0, shift_);
#pragma unroll
      for (float& gain : gain_) gain += source.gain_offset;
    }
  }

  // Starts the loads of row `r`.
  __device__ __forceinline__ void fetch(int r, Row& row) const {
    row.x = load_packet(x_.at(r), present_[r]);
    if constexpr (F::kGated) row.value = load_packet(value_.at(r), present_[r]);
    if constexpr (F::kGradient) row.grad = load_packet(grad_.at(r), present_[r]);
    if constexpr (F::kProducer == Producer::Norm) row.stats = present_[r] ? stats_[r] : RowStats{};
  }

  // Element `i` of each result. Factors apply in PacketReader's order, so that both round alike.
  __device__ __forceinline__ void compute(int r, const Row& row, int i,
                                          float (&out)[F::kResults]) const {
    if constexpr (F::kProducer == Producer::Identity) {
      out[0] = row.x[i];
    } else if constexpr (F::kProducer == Producer::Norm) {
      const float unit = (row.x[i] - row.stats.mean) * row.stats.rstd;
      out[0] = present_[r] ? fmaf(unit, gain_[i], shift_[i]) : 0;
    } else {
      const Activated<float> both = activate<Math, F::kActivation>(row.x[i]);
      out[0] = F::kGradient ? both.slope : both.value;
      if constexpr (F::kGated) out[0] *= row.value[i];
      if constexpr (F::kGradient) out[0] *= row.grad[i];
      if constexpr (F::kResults == 2) out[1] = both.value * row.grad[i];
    }
  }

 private:
  struct Cursor {
    const T* first;
    uint32_t stride;

    __device__ __forceinline__ const T* at(int r) const { return first + uint64_t{stride} * r; }
  };

  // A thread's rows all lie in one part.
  static __device__ __forceinline__ Cursor locate(const AlignedSource& source, uint32_t row,
                                                  uint32_t col) {
    Part part = source.parts[0];
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) {
      if (row >= source.parts[i].row && col >= source.parts[i].col) part = source.parts[i];
    }
    const uint64_t index = uint64_t{row - part.row} * part.stride + (col - part.col);
    return {static_cast<const T*>(part.data) + index, part.stride};
  }

  static __device__ __forceinline__ void load_whole_vector(Vector vector, uint32_t col,
                                                           Values& values) {
    const auto widen = [&](const auto* from) {
      const auto packet = load_packet(from + (from == nullptr ? 0 : col), from != nullptr);
#pragma unroll
      for (int i = 0; i < kPacket; ++i) values[i] = packet[i];
    };
    if (vector.dtype == Dtype::Float32) {
      widen(static_cast<const float*>(vector.data));
    } else {
      widen(static_cast<const T*>(vector.data));
    }
  }

  Cursor x_, value_, grad_;
  bool present_[kThreadRows];
  const RowStats* stats_;
  Values gain_, shift_;
};

}  // namespace tfp8::cuda
