// The cast (quantize and transpose), in at most two launches of one kernel.
//
//   opening  reads the source once: amax, column sums and, if the scale is stored, both layouts.
//   closing  settles the scale from that amax and adds up the column sums. It reads the source only
//            for current scaling, or when the guard finds the stored scale stale.
//
// Blocks hand over partial results rather than use atomics, so nothing needs zeroing first and the
// bias gradient is deterministic.
#include "backends/cuda/tile.cuh"

namespace tfp8::cuda {
namespace {

// Each block of the closing launch reads every partial amax, so there must be few.
constexpr int kMaxBlocks = 1024;

// Sets the register budget, and the grid that fills the card in one wave. These are the most that
// need no spills: Blackwell's code takes a few more registers, and so does widening FP16.
template <class T>
__host__ __device__ constexpr int resident_blocks(Producer producer, int arch) {
  if (sizeof(T) == 4) return producer == Producer::ActivationGrad ? 1 : 2;
  if (producer == Producer::Identity) return arch < 100 ? 3 : 2;
  return std::is_same_v<T, __half> && producer == Producer::Activation && arch >= 120 ? 1 : 2;
}

struct Pass {
  Cast cast;
  bool closing;
  bool alone;  // an opening launch that no closing one follows
};

struct Shared {
  TransposedTile transposed;
  WarpColumns sums;
  float maxima[kWarps];
};

// What a pass writes for each tile. Each is optional.
struct Outputs {
  uint8_t* data;
  uint8_t* transposed;
  float* strip_sums;
};

// A thread's share of one tile.
struct Share {
  Columns columns = {};
  Values sums = {};
};

__device__ __forceinline__ void consume_row(const Cast& cast, const Outputs& out, float scale,
                                            int64_t row, int64_t col, Values& values, Share& share,
                                            float& amax) {
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    share.sums[i] += values[i];
    values[i] = inf_to_nan(values[i]);
    amax = fmaxf(amax, fabsf(values[i]));
  }
  if (out.data == nullptr && out.transposed == nullptr) return;

  const uint4 bytes = to_fp8(cast.rule.format, [&](int i) { return values[i] * scale; });
  const int64_t cols = padded(cast.source.cols);
  if (out.data != nullptr && row < padded(cast.source.rows) && col < cols) {
    *reinterpret_cast<uint4*>(out.data + row * cols + col) = bytes;
  }
  append_row(bytes, share.columns);
}

// Passes the threads' shares through shared memory to the transposed copy and the strip's sums.
__device__ __forceinline__ void exchange(const Source& source, const Outputs& out, int64_t tile_row,
                                         int64_t tile_col, Share& share) {
  Shared& memory = shared<Shared>();
  if (out.transposed != nullptr) stash_columns(share.columns, memory.transposed);
  if (out.strip_sums != nullptr) stash_sums(share.sums, memory.sums);
  __syncthreads();

  const int64_t cols = padded(source.cols);
  if (out.transposed != nullptr) {
    write_columns(memory.transposed, tile_row, tile_col, padded(source.rows), cols, out.transposed);
  }
  if (out.strip_sums != nullptr) write_sums(memory.sums, tile_row, tile_col, cols, out.strip_sums);
  __syncthreads();
}

// Returns this thread's amax.
template <class T, Producer producer>
__device__ __forceinline__ float cast_tiles(const Pass& pass, const Outputs& out, float scale) {
  const Source& source = pass.cast.source;
  // The launcher checks that the count of tiles fits.
  const auto tiles_across = static_cast<uint32_t>(ceil_div(source.cols, kTile));
  const auto tiles = static_cast<uint32_t>(ceil_div(source.rows, kTile)) * tiles_across;
  float amax = 0;
  for (uint32_t step = blockIdx.x; step < tiles; step += gridDim.x) {
    // The closing launch starts where the opening one ended, which is still in L2.
    const uint32_t tile = pass.closing ? tiles - 1 - step : step;
    const int64_t tile_row = int64_t{tile / tiles_across} * kTile;
    const int64_t tile_col = int64_t{tile % tiles_across} * kTile;
    const int64_t row = tile_row + first_row();
    const int64_t col = tile_col + first_col();
    Share share;
    for_each_row<2>(PacketReader<T, producer>(source, col), row, [&](int r, Values& values) {
      consume_row(pass.cast, out, scale, row + r, col, values, share, amax);
    });
    if (out.transposed != nullptr || out.strip_sums != nullptr) {
      exchange(source, out, tile_row, tile_col, share);
    }
  }
  return amax;
}

__device__ __forceinline__ void finish_sums(const Cast& cast) {
  const int64_t strips = ceil_div(cast.source.rows, kTile);
  const int64_t stride = padded(cast.source.cols);
  for (int64_t col = int64_t{blockIdx.x} * kThreads + threadIdx.x; col < cast.source.cols;
       col += int64_t{gridDim.x} * kThreads) {
    float sum = 0;
#pragma unroll 16
    for (int64_t strip = 0; strip < strips; ++strip) {
      sum += cast.scratch[kMaxBlocks + strip * stride + col];
    }
    if (cast.sums_dtype == Dtype::Float32) {
      static_cast<float*>(cast.column_sums)[col] = sum;
    } else if (cast.sums_dtype == Dtype::BFloat16) {
      static_cast<__nv_bfloat16*>(cast.column_sums)[col] = __float2bfloat16_rn(sum);
    } else {
      static_cast<__half*>(cast.column_sums)[col] = __float2half_rn(sum);
    }
  }
}

template <class T, Producer producer>
__global__ void __launch_bounds__(kThreads, resident_blocks<T>(producer, kCompiledArch))
    cast_kernel(const __grid_constant__ Pass pass) {
  const Cast& cast = pass.cast;
  const bool measured = !writes_at_once(cast.stored, cast.rule);
  const bool leader = blockIdx.x == 0 && threadIdx.x == 0;
  Outputs out{cast.data, cast.transposed, nullptr};
  float scale = 1;

  if (pass.closing) {
    // Both launches have the same grid.
    float amax = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += kThreads)
      amax = fmaxf(amax, cast.scratch[i]);
    amax = block_max(amax, shared<Shared>().maxima);
    const ScaleRecord record = settle_scale(cast.stored, cast.measure ? amax : 0, cast.rule);
    if (leader) *cast.record = record;
    // Non-negative floats order like their bits.
    if (leader && cast.running_amax != nullptr) {
      atomicMax(reinterpret_cast<unsigned*>(cast.running_amax), __float_as_uint(amax));
    }
    if (cast.column_sums != nullptr) finish_sums(cast);
    if (!measured && record.mark == 0) return;
    if (out.data == nullptr && out.transposed == nullptr) return;
    scale = record.scale;
  } else {
    if (measured) {
      out = {};
    } else {
      scale = cast.stored->scale;
    }
    if (cast.column_sums != nullptr) out.strip_sums = cast.scratch + kMaxBlocks;
    if (pass.alone && leader) *cast.record = settle_scale(cast.stored, 0, cast.rule);
  }

  const float amax = cast_tiles<T, producer>(pass, out, scale);
  if (pass.closing || pass.alone) return;
  const float block_amax = block_max(amax, shared<Shared>().maxima);
  if (threadIdx.x == 0) cast.scratch[blockIdx.x] = block_amax;
}

}  // namespace

int64_t cast_scratch(int64_t rows, int64_t cols, bool column_sums) {
  return kMaxBlocks + (column_sums ? ceil_div(rows, kTile) * padded(cols) : 0);
}

void launch_cast(const Cast& cast, const Device& device, cudaStream_t stream) {
  const int64_t tiles = ceil_div(cast.source.rows, kTile) * ceil_div(cast.source.cols, kTile);
  check(tiles <= INT32_MAX ? cudaSuccess : cudaErrorInvalidValue, "counting a cast's tiles");
  with_source(cast.source, [&]<class T, Producer producer>() {
    // Even an empty source needs one block, to write the record and zero the sums.
    const int64_t wave =
        smaller(kMaxBlocks, device.multiprocessors * resident_blocks<T>(producer, device.arch));
    const int64_t blocks = larger<int64_t>(1, smaller(tiles, wave));
    const bool alone = !cast.measure && cast.column_sums == nullptr;
    launch(cast_kernel<T, producer>, blocks, sizeof(Shared), stream, Pass{cast, false, alone});
    if (!alone) {
      launch(cast_kernel<T, producer>, blocks, sizeof(Shared), stream, Pass{cast, true, false});
    }
  });
}

}  // namespace tfp8::cuda
