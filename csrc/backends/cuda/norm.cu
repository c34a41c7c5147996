// Row statistics and the backward pass of LayerNorm and RMSNorm. A warp reduces a row.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

constexpr int kSpan = kWarpSize * kPacket;

template <class T, class Term>
__device__ __forceinline__ float row_mean(const T* row, int64_t cols, Term term) {
  float sum = 0;
#pragma unroll 2
  for (int64_t col = threadIdx.x % kWarpSize * kPacket; col < cols; col += kSpan) {
    const int count = packet_count(col, cols);
    Packet<T> x;
    x.load(row + col, count);
#pragma unroll
    for (int i = 0; i < kPacket; ++i) sum += i < count ? term(x[i]) : 0;
  }
  return warp_sum(sum) / static_cast<float>(cols);
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_stats_kernel(const NormStats norm) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (row >= norm.rows) return;
  const T* x = static_cast<const T*>(norm.input) + row * norm.cols;
  // Two passes, the second from cache: E[x^2] - E[x]^2 cancels when the mean is large.
  const float mean = norm.centered ? row_mean(x, norm.cols, [](float v) { return v; }) : 0;
  const float variance = row_mean(x, norm.cols, [=](float v) { return (v - mean) * (v - mean); });
  if (threadIdx.x % kWarpSize == 0) {
    norm.stats[row] = {mean, 1 / sqrtf(overflow_to_nan(variance) + norm.eps)};
  }
}

// Each row's means of the scaled gradient, alone and times the normalised input.
struct RowMeans {
  float grad[kNormStripRows];
  float product[kNormStripRows];
};

template <class T>
__global__ void __launch_bounds__(kThreads) norm_backward_kernel(const NormBackward norm) {
  RowMeans& means = shared<RowMeans>();
  const int64_t first = int64_t{blockIdx.x} * kNormStripRows;
  const int rows = static_cast<int>(smaller<int64_t>(norm.rows - first, int64_t{kNormStripRows}));
  const T* inputs = static_cast<const T*>(norm.input) + first * norm.cols;
  const T* grads = static_cast<const T*>(norm.grad) + first * norm.cols;
  Packet<T> x, grad;
  Values gain;

  for (int r = static_cast<int>(threadIdx.x / kWarpSize); r < rows; r += kWarps) {
    const RowStats stats = norm.stats[first + r];
    float sum = 0;
    float product = 0;
    for (int64_t col = threadIdx.x % kWarpSize * kPacket; col < norm.cols; col += kSpan) {
      const int count = packet_count(col, norm.cols);
      x.load(inputs + r * norm.cols + col, count);
      grad.load(grads + r * norm.cols + col, count);
      load_vector(norm.gain, col, count, gain);
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        const float scaled = grad[i] * (gain[i] + norm.gain_offset);
        sum += scaled;
        product += scaled * ((x[i] - stats.mean) * stats.rstd);
      }
    }
    sum = warp_sum(sum);
    product = warp_sum(product);
    if (threadIdx.x % kWarpSize == 0) {
      means.grad[r] = norm.centered ? sum / static_cast<float>(norm.cols) : 0;
      means.product[r] = product / static_cast<float>(norm.cols);
    }
  }
  __syncthreads();

  // Now a thread owns columns, so that the parameter gradients stay in its registers.
  for (int64_t col = threadIdx.x * kPacket; col < norm.cols; col += kThreads * kPacket) {
    const int count = packet_count(col, norm.cols);
    load_vector(norm.gain, col, count, gain);
    Values gain_sums = {};
    Values shift_sums = {};
    for (int r = 0; r < rows; ++r) {
      const RowStats stats = norm.stats[first + r];
      x.load(inputs + r * norm.cols + col, count);
      grad.load(grads + r * norm.cols + col, count);
      Values result;
      load_vector({norm.skip, norm.dtype}, (first + r) * norm.cols + col, count, result);
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        const float unit = (x[i] - stats.mean) * stats.rstd;
        const float scaled = grad[i] * (gain[i] + norm.gain_offset);
        gain_sums[i] += grad[i] * unit;
        shift_sums[i] += grad[i];
        result[i] += (scaled - means.grad[r] - unit * means.product[r]) * stats.rstd;
      }
      store_values(static_cast<T*>(norm.grad_input) + (first + r) * norm.cols + col, count, result);
    }
    store_values(norm.strips + blockIdx.x * norm.cols + col, count, gain_sums);
    store_values(norm.strips + (int64_t{gridDim.x} + blockIdx.x) * norm.cols + col, count,
                 shift_sums);
  }
}

}  // namespace

void launch_norm_stats(const NormStats& norm, cudaStream_t stream) {
  with_dtype(norm.dtype, [&]<class T>() {
    launch(norm_stats_kernel<T>, ceil_div(norm.rows, kWarps), 0, stream, norm);
  });
}

void launch_norm_backward(const NormBackward& norm, cudaStream_t stream) {
  with_dtype(norm.dtype, [&]<class T>() {
    launch(norm_backward_kernel<T>, ceil_div(norm.rows, kNormStripRows), sizeof(RowMeans), stream,
           norm);
  });
}

}  // namespace tfp8::cuda
