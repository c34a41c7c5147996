// The epilogue of a product with row scales, for cards where cuBLASLt has none: both scales, the
// bias and what the output held, with one rounding. A warp spans part of one row.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

constexpr int kSpan = kWarpSize * kPacket;

// Not through the read-only cache, since this kernel writes the same memory.
template <class T>
__device__ __forceinline__ void add_packet(const T* from, Values& values) {
  Packet<T> packet;
#pragma unroll
  for (int i = 0; i < Packet<T>::kWords; i += 4) {
    packet.set_quad(i, reinterpret_cast<const uint4*>(from)[i / 4]);
  }
#pragma unroll
  for (int i = 0; i < kPacket; ++i) values[i] += packet[i];
}

template <class T>
__global__ void __launch_bounds__(kThreads) row_scaling_kernel(const RowScaling scaling) {
  const Product& product = scaling.product;
  const auto spans = static_cast<uint32_t>(ceil_div(product.m, kSpan));
  const int64_t row = int64_t{blockIdx.x / spans} * kWarps + threadIdx.x / kWarpSize;
  const int64_t col = int64_t{blockIdx.x % spans} * kSpan + threadIdx.x % kWarpSize * kPacket;
  if (row >= product.n || col >= product.m) return;
  const int64_t first = row * product.m + col;
  T* out = static_cast<T*>(product.out) + first;

  Values values = {};
  if (scaling.sums_dtype == Dtype::Float32) {
    add_packet(static_cast<const float*>(scaling.sums) + first, values);
  } else {
    add_packet(static_cast<const T*>(scaling.sums) + first, values);
  }
  const float of_row = static_cast<const float*>(product.left.scale_inv)[row];
  Packet<float> of_cols;
  of_cols.load_quads(static_cast<const float*>(product.right.scale_inv) + col, kPacket);
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    // The smaller first, so that a result which fits cannot overflow on its way.
    values[i] = values[i] * fminf(of_row, of_cols[i]) * fmaxf(of_row, of_cols[i]);
  }
  if (product.bias != nullptr) add_packet(static_cast<const T*>(product.bias) + col, values);
  if (product.accumulate) add_packet(out, values);
  store_quads(out, kPacket, values);
}

}  // namespace

void launch_row_scaling(const RowScaling& scaling, cudaStream_t stream) {
  const Product& product = scaling.product;
  const int64_t blocks = ceil_div(product.n, kWarps) * ceil_div(product.m, kSpan);
  with_dtype(product.dtype,
             [&]<class T>() { launch(row_scaling_kernel<T>, blocks, 0, stream, scaling); });
}

}  // namespace tfp8::cuda
