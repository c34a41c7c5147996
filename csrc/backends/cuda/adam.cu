// Adam's step for many tensors in one launch (multi-tensor apply). A thread has one packet, so two
// neighbours share a scale. Compiled without contraction: see core/adam.h.
#include <cuda_fp8.h>

#include "backends/cuda/in_place.cuh"

namespace tfp8::cuda {
namespace {

struct OneLane {
  using Real = float;
  using Int = int32_t;
  using Word = uint32_t;
  static TFP8_INLINE float root(float value) { return sqrtf(value); }
};
using Adam = AdamMath<OneLane>;

static_assert(kMomentBlock == 2 * kPacket);
constexpr int kTensorsInLaunch = 32;

struct Batch {
  AdamRule rule;
  uint32_t first_block[kTensorsInLaunch];  // UINT32_MAX where there is no tensor
  bool aligned[kTensorsInLaunch];
  AdamTensor tensors[kTensorsInLaunch];
};
static_assert(sizeof(Batch) <= 4096, "the most that every driver takes as a kernel's arguments");

// Where a thread works.
struct Place {
  int64_t first, block;
  int count;
  bool whole;
  uint32_t counter;
};

template <WeightForm form>
struct Weights {
  using T =
      std::conditional_t<form == WeightForm::Float32, float,
                         std::conditional_t<form == WeightForm::Master, __half, __nv_bfloat16>>;
  static constexpr bool kHasExtra = extra_size(form) > 0;
  Bits<sizeof(T)> weight;
  Bits<form == WeightForm::Master ? 4 : 2> extra;

  __device__ __forceinline__ void load(const AdamTensor& tensor, const Place& at) {
    weight.load(tensor.weight, at.first, at.count, at.whole);
    if constexpr (kHasExtra) extra.load(tensor.extra, at.first, at.count, at.whole);
  }

  __device__ __forceinline__ float operator[](int i) const {
    const float value = widened<T>(weight[i]);
    if constexpr (form == WeightForm::Remainder) {
      return Adam::with_remainder(value, static_cast<int16_t>(extra[i]));
    } else if constexpr (form == WeightForm::Master) {
      // A copy that does not round to the weight is stale: other code has written the weight.
      const float master = __uint_as_float(extra[i]);
      return widened<T>(rounded_bits<T>(master)) == value ? master : value;
    } else {
      return value;
    }
  }

  __device__ __forceinline__ void set(int i, float value, uint32_t noise) {
    if constexpr (form == WeightForm::Stochastic) {
      weight.set(i, Adam::to_bfloat16(value, noise & 0xFFFFU) >> 16);
    } else if constexpr (form == WeightForm::Remainder) {
      const uint32_t sum = Adam::to_bfloat16(value, 0x8000U);
      weight.set(i, sum >> 16);
      extra.set(i, (sum ^ 0x8000U) & 0xFFFFU);
    } else {
      weight.set(i, rounded_bits<T>(value));
      if constexpr (kHasExtra) extra.set(i, __float_as_uint(value));
    }
  }

  __device__ __forceinline__ void store(const AdamTensor& tensor, const Place& at) const {
    weight.store(tensor.weight, at.first, at.count, at.whole);
    if constexpr (kHasExtra) extra.store(tensor.extra, at.first, at.count, at.whole);
  }
};

template <class T>
__device__ __forceinline__ void load_gradient(const AdamTensor& tensor, const Place& at,
                                              Values& values) {
  Bits<sizeof(T)> bits;
  bits.load(tensor.grad, at.first, at.count, at.whole);
#pragma unroll
  for (int i = 0; i < kPacket; ++i) values[i] = widened<T>(bits[i]);
}

template <int size>
struct StoredMoments {
  Bits<size> first, second;
  uint32_t first_scale = 0, second_scale = 0;

  __device__ __forceinline__ void load(const AdamTensor& tensor, const Place& at) {
    first.load(tensor.first, at.first, at.count, at.whole);
    second.load(tensor.second, at.first, at.count, at.whole);
    if (size > 1 || at.count == 0) return;
    first_scale = tensor.first_scales[at.block], second_scale = tensor.second_scales[at.block];
  }

  __device__ __forceinline__ Adam::Pair operator[](int i) const {
    if constexpr (size == 1) {
      const auto pair = static_cast<uint16_t>(first.words[i / 4] >> (i / 2 % 2 * 16));
      const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
      return {widened<__half>(i % 2 == 0 ? halves.x : halves.y) * Adam::power_of(first_scale),
              widened<__half>(second[i] << 7) * Adam::power_of(second_scale)};
    } else {
      using T = std::conditional_t<size == 2, __nv_bfloat16, float>;
      return {widened<T>(first[i]), widened<T>(second[i])};
    }
  }

  // The whole warp must take part.
  __device__ __forceinline__ void encode(const Values& firsts, const Values& seconds,
                                         const uint32_t (&noise)[kPacket]) {
    if constexpr (size == 1) {
      first_scale = shared_scale(firsts, first_moment_format());
      second_scale = shared_scale(seconds, second_moment_format());
    }
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if constexpr (size == 1) {
        first.set(i, Adam::first_code(firsts[i], Adam::inverse_of(first_scale), noise[i]));
        second.set(i, Adam::second_code(seconds[i], Adam::inverse_of(second_scale), noise[i]));
      } else if constexpr (size == 2) {
        first.set(i, Adam::to_bfloat16(firsts[i], Adam::first_moment_noise(noise[i]) >> 16) >> 16);
        second.set(i, Adam::to_bfloat16(seconds[i], noise[i] >> 16) >> 16);
      } else {
        first.set(i, __float_as_uint(firsts[i]));
        second.set(i, __float_as_uint(seconds[i]));
      }
    }
  }

  __device__ __forceinline__ void store(const AdamTensor& tensor, const Place& at) const {
    first.store(tensor.first, at.first, at.count, at.whole);
    second.store(tensor.second, at.first, at.count, at.whole);
    if (size > 1 || at.count == 0 || threadIdx.x % 2 != 0) return;
    tensor.first_scales[at.block] = first_scale, tensor.second_scales[at.block] = second_scale;
  }

  static __device__ __forceinline__ uint32_t shared_scale(const Values& values,
                                                          MomentFormat format) {
    float amax = 0;
#pragma unroll
    for (const float value : values) amax = fmaxf(amax, Adam::finite_magnitude(value));
    return Adam::scale_for(fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, 1)), format);
  }
};

// Left to choose, nvcc 13.2 spills on Blackwell to fit a third block. Zero leaves it the choice.
constexpr int kResidentBlocks = kCompiledArch >= 100 ? 2 : 0;

template <WeightForm form, int moment_size>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    adam_kernel(const __grid_constant__ Batch batch) {
  // Find the tensor by bisection.
  int index = 0;
#pragma unroll
  for (int step = kTensorsInLaunch / 2; step > 0; step /= 2) {
    if (batch.first_block[index + step] <= blockIdx.x) index += step;
  }
  const AdamTensor& tensor = batch.tensors[index];
  const uint32_t packet = (blockIdx.x - batch.first_block[index]) * kThreads + threadIdx.x;
  const auto across = static_cast<uint32_t>(2 * tensor.blocks_across());
  const int64_t row = packet / across;
  const int64_t col = int64_t{packet % across} * kPacket;
  const int count = row < tensor.rows ? packet_count(col, tensor.cols) : 0;
  const int64_t first = count > 0 ? row * tensor.cols + col : 0;
  const Place at = {first, packet / 2, count,
                    count == kPacket && batch.aligned[index] && first % kPacket == 0,
                    tensor.counter(row, col)};

  // Every load is issued before any is used.
  Weights<form> old_weights, new_weights;
  StoredMoments<moment_size> old_moments, new_moments;
  Values grad, firsts, seconds;
  old_weights.load(tensor, at);
  old_moments.load(tensor, at);
  batch.rule.wide_grad ? load_gradient<float>(tensor, at, grad)
                       : load_gradient<typename Weights<form>::T>(tensor, at, grad);

  uint32_t noise[kPacket];
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    const float weight = old_weights[i];
    const Adam::Pair next = Adam::next_moments(batch.rule, old_moments[i], grad[i], weight);
    noise[i] = Adam::noise(at.counter + i);
    new_weights.set(i, Adam::next_weight(batch.rule, weight, Adam::direction(batch.rule, next)),
                    noise[i]);
    firsts[i] = next.first, seconds[i] = next.second;
  }
  new_weights.store(tensor, at);
  new_moments.encode(firsts, seconds, noise);
  new_moments.store(tensor, at);
}

bool all_aligned(const AdamTensor& tensor) {
  uintptr_t addresses = 0;
  for (const void* pointer : std::initializer_list<const void*>{
           tensor.weight, tensor.grad, tensor.first, tensor.second, tensor.extra}) {
    addresses |= reinterpret_cast<uintptr_t>(pointer);
  }
  return addresses % sizeof(uint4) == 0;
}

}  // namespace

void launch_adam(const AdamRule& rule, std::span<const AdamTensor> tensors, cudaStream_t stream) {
  void (*kernel)(Batch) = nullptr;
  with_adam_forms(rule, [&]<WeightForm form, Moments moments>() {
    kernel = adam_kernel<form, size_of(moments)>;
  });
  for (size_t start = 0; start < tensors.size(); start += kTensorsInLaunch) {
    Batch batch{};
    batch.rule = rule;
    int64_t blocks = 0;
    for (size_t i = 0; i < kTensorsInLaunch; ++i) {
      batch.first_block[i] = UINT32_MAX;
      if (start + i >= tensors.size()) continue;
      const AdamTensor& tensor = batch.tensors[i] = tensors[start + i];
      batch.first_block[i] = blocks;
      batch.aligned[i] = all_aligned(tensor);
      blocks += ceil_div(2 * tensor.rows * tensor.blocks_across(), kThreads);
    }
    launch(kernel, blocks, 0, stream, batch);
  }
}

}  // namespace tfp8::cuda
