// Cross-entropy and its gradient. A block reads one row with a running maximum (online softmax),
// and then reads it again and overwrites it.
#include "backends/cuda/in_place.cuh"

namespace tfp8::cuda {
namespace {

constexpr int kSpan = kThreads * kPacket;

struct LossMath {
  static __device__ __forceinline__ float exp(float x) { return __expf(x); }
  static __device__ __forceinline__ float reciprocal(float x) { return __fdividef(1, x); }
};

struct Slots {
  float max[kWarps], sums[3][kWarps];
};

// Every thread gets the sums.
__device__ __forceinline__ RowSums over_block(RowSums own) {
  auto& slots = shared<Slots>();
  const float max = block_max(own.max, slots.max);
  float sums[3] = {own.exps * LossMath::exp(own.max - max), own.weights, own.weighted};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    sums[i] = warp_sum(sums[i]);
    if (threadIdx.x % kWarpSize == 0) slots.sums[i][threadIdx.x / kWarpSize] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    sums[i] = 0;
#pragma unroll
    for (const float slot : slots.sums[i]) sums[i] += slot;
  }
  return {max, sums[0], sums[1], sums[2]};
}

// One thread's view of a row.
template <class T>
struct Row {
  const CrossEntropy& loss;
  void* logits;

  __device__ __forceinline__ bool is_whole(int count) const {
    return count == kPacket && is_aligned(logits);
  }

  __device__ __forceinline__ void load(int64_t col, int count, Values& values,
                                       Values& slopes) const {
    Bits<sizeof(T)> bits;
    bits.load(logits, col, count, is_whole(count));
    // Asked once for the packet, and not for each element.
    if (loss.form.cap == 0) {
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        values[i] = widened<T>(bits[i]) * loss.form.scale, slopes[i] = loss.form.scale;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      const SeenLogit<float> seen = seen_logit<LossMath>(loss.form, widened<T>(bits[i]));
      values[i] = seen.value, slopes[i] = seen.slope;
    }
  }

  __device__ __forceinline__ void load_weights(int64_t col, int count, Values& weights) const {
    if (loss.class_weights != nullptr) return load_values(loss.class_weights + col, count, weights);
#pragma unroll
    for (int i = 0; i < kPacket; ++i) weights[i] = i < count ? 1 : 0;
  }

  __device__ __forceinline__ RowSums own_sums() const {
    RowSums sums = {kLowestFloat, 0, 0, 0};
#pragma unroll 1
    for (int64_t col = threadIdx.x * kPacket; col < loss.cols; col += kSpan) {
      const int count = packet_count(col, loss.cols);
      Values values, slopes, weights;
      load(col, count, values, slopes);
      if (loss.form.smoothing != 0) {
        load_weights(col, count, weights);
#pragma unroll
        for (int i = 0; i < kPacket; ++i) {
          sums.weights += weights[i], sums.weighted += weights[i] * values[i];
        }
      }
      float max = sums.max;
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        if (i >= count) values[i] = -INFINITY;
        max = fmaxf(max, values[i]);
      }
      float exps = 0;
#pragma unroll
      for (const float value : values) exps += LossMath::exp(value - max);
      sums.exps = sums.exps * LossMath::exp(sums.max - max) + exps;
      sums.max = max;
    }
    return sums;
  }

  __device__ __forceinline__ void write_gradient(int64_t target, float max,
                                                 const RowLoss& result) const {
#pragma unroll 1
    for (int64_t col = threadIdx.x * kPacket; col < loss.cols; col += kSpan) {
      const int count = packet_count(col, loss.cols);
      Values values, slopes, weights;
      load(col, count, values, slopes);
#pragma unroll
      for (float& value : values) value = exp_or_zero<LossMath>(value - max) * result.of_exp;
      if (loss.form.smoothing != 0) {
        load_weights(col, count, weights);
#pragma unroll
        for (int i = 0; i < kPacket; ++i) values[i] -= weights[i] * result.of_weight;
      }
      Bits<sizeof(T)> bits;
      const auto own = static_cast<int>(target - col);
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        if (i == own) values[i] -= result.of_target;
        bits.set(i, rounded_bits<T>(values[i] * slopes[i]));
      }
      bits.store(logits, col, count, is_whole(count));
    }
  }

  __device__ __forceinline__ void clear() const {
#pragma unroll 1
    for (int64_t col = threadIdx.x * kPacket; col < loss.cols; col += kSpan) {
      const int count = packet_count(col, loss.cols);
      Bits<sizeof(T)>().store(logits, col, count, is_whole(count));
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    cross_entropy_kernel(const __grid_constant__ CrossEntropy loss) {
  const Row<T> row = {loss, loss.row_at(blockIdx.x)};
#ifdef __CUDA_ARCH__
  // Or nvcc 13.2 uses generic loads and stores on Blackwell.
  __builtin_assume(__isGlobal(row.logits));
#endif
  const int64_t given = loss.targets[blockIdx.x];
  if (given == loss.form.ignore_index) {
    if (threadIdx.x == 0) loss.losses[blockIdx.x] = 0;
    if (loss.factors != nullptr) row.clear();
    return;
  }
  // Read before the barriers, after which another thread overwrites it.
  const int64_t target = loss.is_class(given) ? given : 0;
  const float own = widened<T>(static_cast<const Unsigned<sizeof(T)>*>(row.logits)[target]);
  const RowSums sums = over_block(row.own_sums());
  const RowLoss result =
      row_loss(loss, blockIdx.x, sums, logf(sums.exps), seen_logit<LossMath>(loss.form, own).value);
  if (threadIdx.x == 0) loss.losses[blockIdx.x] = result.loss;
  if (loss.factors != nullptr) row.write_gradient(target, sums.max, result);
}

}  // namespace

void launch_cross_entropy(const CrossEntropy& loss, cudaStream_t stream) {
  with_dtype(loss.dtype, [&]<class T>() {
    launch(cross_entropy_kernel<T>, loss.rows, sizeof(Slots), stream, loss);
  });
}

}  // namespace tfp8::cuda
