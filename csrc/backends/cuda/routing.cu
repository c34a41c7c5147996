// From experts' rows back to their tokens (unpermute), and the gradient of the routing weights.
// Each result has one owner, so there are no atomics and every run gives the same bits.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

constexpr int kSpan = kWarpSize * kPacket;

struct Combination {
  Routed routed;
  const float* weights;
  void* out;
};

// A warp spans part of one token.
template <class T>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Combination params) {
  const Routed& routed = params.routed;
  const auto spans = static_cast<uint32_t>(ceil_div(routed.cols, kSpan));
  const int64_t token = int64_t{blockIdx.x / spans} * kWarps + threadIdx.x / kWarpSize;
  const int64_t col = int64_t{blockIdx.x % spans} * kSpan + threadIdx.x % kWarpSize * kPacket;
  if (token >= routed.tokens || col >= routed.cols) return;
  const int count = packet_count(col, routed.cols);

  Values sums = {};
#pragma unroll 1
  for (int64_t slot = token * routed.choices; slot < (token + 1) * routed.choices; ++slot) {
    const auto* row = static_cast<const T*>(routed.row_of(slot));
    if (row == nullptr) continue;
    const float weight = params.weights == nullptr ? 1 : params.weights[slot];
    Packet<T> packet;
    packet.load(row + col, count);
#pragma unroll
    for (int i = 0; i < kPacket; ++i) sums[i] = fmaf(packet[i], weight, sums[i]);
  }
  store_values(static_cast<T*>(params.out) + token * routed.cols + col, count, sums);
}

struct RowDots {
  Routed routed;
  const void* tokens;
  float* out;
};

// A warp takes one row. A token's choices are neighbours, so its own row comes from L1.
template <class T>
__global__ void __launch_bounds__(kThreads) dot_rows_kernel(const RowDots params) {
  const Routed& routed = params.routed;
  const int64_t slot = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const bool exists = slot < routed.tokens * routed.choices;
  const auto* row = exists ? static_cast<const T*>(routed.row_of(slot)) : nullptr;

  float sum = 0;
  if (row != nullptr) {
    const auto token = static_cast<uint32_t>(slot) / static_cast<uint32_t>(routed.choices);
    const T* own = static_cast<const T*>(params.tokens) + token * routed.cols;
#pragma unroll 1
    for (int64_t col = threadIdx.x % kWarpSize * kPacket; col < routed.cols; col += kSpan) {
      Packet<T> left, right;
      left.load(row + col, packet_count(col, routed.cols));
      right.load(own + col, packet_count(col, routed.cols));
#pragma unroll
      for (int i = 0; i < kPacket; ++i) sum = fmaf(left[i], right[i], sum);
    }
  }
  sum = warp_sum(sum);
  if (exists && threadIdx.x % kWarpSize == 0) params.out[slot] = sum;
}

}  // namespace

void launch_combination(const Routed& routed, const float* weights, void* out,
                        cudaStream_t stream) {
  const int64_t blocks = ceil_div(routed.tokens, kWarps) * ceil_div(routed.cols, kSpan);
  with_dtype(routed.dtype, [&]<class T>() {
    launch(combine_kernel<T>, blocks, 0, stream, Combination{routed, weights, out});
  });
}

void launch_row_dots(const Routed& routed, const void* tokens, float* out, cudaStream_t stream) {
  const int64_t blocks = ceil_div(routed.tokens * routed.choices, kWarps);
  with_dtype(routed.dtype, [&]<class T>() {
    launch(dot_rows_kernel<T>, blocks, 0, stream, RowDots{routed, tokens, out});
  });
}

}  // namespace tfp8::cuda
