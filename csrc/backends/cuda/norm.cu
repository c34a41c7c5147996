// Row statistics of LayerNorm and RMSNorm, in one pass. A warp, or part of one, reduces a row.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

// One lane's share of a row. E[x^2] - E[x]^2 cancels when the mean is large, so the sums are taken
// about a pivot: the mean of the lane's first packet, which no single outlier can drag far.
struct ShiftedSums {
  float pivot = 0, count = 0, sum = 0, squares = 0;

  template <class T>
  __device__ __forceinline__ void pivot_on(const Packet<T>& x, int elements) {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) pivot += x[i];
    pivot = __fdividef(pivot, static_cast<float>(elements));
  }

  template <class T>
  __device__ __forceinline__ void add(const Packet<T>& x, int elements) {
    count += static_cast<float>(elements);
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      const float deviation = i < elements ? x[i] - pivot : 0;
      sum += deviation;
      squares += deviation * deviation;
    }
  }

  __device__ __forceinline__ float total() const { return count * pivot + sum; }

  __device__ __forceinline__ float squares_about(float mean) const {
    const float gap = pivot - mean;
    return squares + gap * (2 * sum + count * gap);
  }
};

struct StatsLaunch {
  NormStats norm;
  int lanes;  // for each row: a power of two
};

template <class T>
__global__ void __launch_bounds__(kThreads) norm_stats_kernel(const StatsLaunch job) {
  const NormStats& norm = job.norm;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / job.lanes) + threadIdx.x / job.lanes;
  const int64_t first_col = threadIdx.x % job.lanes * kPacket;
  // Lanes past the last row read nothing, but the shuffles need them.
  const int64_t cols = row < norm.rows ? norm.cols : 0;
  const T* input = static_cast<const T*>(norm.input) + row * cols;

  ShiftedSums sums;
  const int step = job.lanes * kPacket;
  int64_t col = first_col;

  // Whole packets, two in flight and with no test for each element.
  const int64_t end_of_pairs = is_aligned(input) ? cols - step - kPacket : -1;
#pragma unroll 1
  for (; col <= end_of_pairs; col += 2 * step) {
    Packet<T> x, next;
    x.load_quads(input + col, kPacket);
    next.load_quads(input + col + step, kPacket);
    if (norm.centered && col == first_col) sums.pivot_on(x, kPacket);
    sums.add(x, kPacket);
    sums.add(next, kPacket);
  }
#pragma unroll 1
  for (; col < cols; col += step) {
    const int count = packet_count(col, cols);
    Packet<T> x;
    x.load(input + col, count);
    if (norm.centered && col == first_col) sums.pivot_on(x, count);
    sums.add(x, count);
  }

  const auto width = static_cast<float>(norm.cols);
  const float mean = norm.centered ? lanes_sum(sums.total(), job.lanes) / width : 0;
  const float variance = lanes_sum(sums.squares_about(mean), job.lanes) / width;
  if (first_col == 0 && row < norm.rows) {
    norm.stats[row] = {mean, 1 / sqrtf(overflow_to_nan(variance) + norm.eps)};
  }
}

}  // namespace

void launch_norm_stats(const NormStats& norm, cudaStream_t stream) {
  // Two packets to a lane halve a narrow row's shuffles.
  const int lanes = lanes_for(ceil_div(norm.cols, 2 * kPacket));
  with_dtype(norm.dtype, [&]<class T>() {
    launch(norm_stats_kernel<T>, ceil_div(norm.rows, kThreads / lanes), 0, stream,
           StatsLaunch{norm, lanes});
  });
}

}  // namespace tfp8::cuda
