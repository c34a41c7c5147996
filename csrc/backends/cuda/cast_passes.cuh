// A cast with one scale is at most two launches.
//
//   opening  reads the source once: amax, column sums and, if the scale is stored, both layouts.
//   closing  settles the scale from that amax and adds up the column sums. It reads the source only
//            if the opening pass wrote nothing, or wrote at a scale that did not hold.
//
// Blocks hand over partial results rather than use atomics, so nothing needs zeroing first and the
// bias gradient is deterministic.
#pragma once

#include "backends/cuda/tile.cuh"

namespace tfp8::cuda {

// Each block of the closing launch reads every partial amax, so there must be few.
constexpr int kMaxBlocks = 1024;

// The scratch holds each block's amax, and then the column sums of each row of tiles.
TFP8_INLINE float* strip_sums(const Cast& cast) { return cast.scratch + kMaxBlocks; }

enum class Pass : int {
  Opening,
  Closing,
  Alone,  // an opening launch that no closing one follows
};

// What a pass does with each tile, as decided on the device.
struct Duty {
  bool reads, writes, sums;
  float scale;
};

__device__ __forceinline__ void finish_sums(const Cast& cast) {
  const int64_t strips = ceil_div(cast.source.rows, kTile);
  const int64_t stride = padded(cast.source.cols);
  for (int64_t col = int64_t{blockIdx.x} * kThreads + threadIdx.x; col < cast.source.cols;
       col += int64_t{gridDim.x} * kThreads) {
    float sum = 0;
#pragma unroll 16
    for (int64_t strip = 0; strip < strips; ++strip) {
      sum += strip_sums(cast)[strip * stride + col];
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

// Every thread of every block calls this before it reads a tile.
__device__ __forceinline__ Duty begin_pass(const Cast& cast, Pass pass, float (&maxima)[kWarps]) {
  const bool at_once = writes_at_once(cast.stored, cast.rule);
  const bool has_layout = cast.data != nullptr || cast.transposed != nullptr;
  const bool leader = blockIdx.x == 0 && threadIdx.x == 0;
  if (pass != Pass::Closing) {
    if (pass == Pass::Alone && leader) *cast.record = settle_scale(cast.stored, 0, cast.rule);
    return {.reads = true,
            .writes = at_once && has_layout,
            .sums = cast.column_sums != nullptr,
            .scale = at_once ? cast.stored->scale : 1};
  }

  // Both launches have the same grid.
  float amax = 0;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < gridDim.x; i += kThreads) amax = fmaxf(amax, cast.scratch[i]);
  amax = block_max(amax, maxima);
  const ScaleRecord record = settle_scale(cast.stored, cast.measure ? amax : 0, cast.rule);
  if (leader) *cast.record = record;
  // Non-negative floats order like their bits.
  if (leader && cast.running_amax != nullptr) {
    atomicMax(reinterpret_cast<unsigned*>(cast.running_amax), __float_as_uint(amax));
  }
  if (cast.column_sums != nullptr) finish_sums(cast);
  const bool writes = has_layout && (!at_once || record.mark != 0);
  return {.reads = writes, .writes = writes, .sums = false, .scale = record.scale};
}

// And this after its last tile, with the amax that it saw.
__device__ __forceinline__ void end_pass(const Cast& cast, Pass pass, float amax,
                                         float (&maxima)[kWarps]) {
  if (pass != Pass::Opening) return;
  amax = block_max(amax, maxima);
  if (threadIdx.x == 0) cast.scratch[blockIdx.x] = amax;
}

struct TileCount {
  uint32_t across, total;
};

inline TileCount count_tiles(int64_t rows, int64_t cols) {
  const int64_t across = ceil_div(cols, kTile);
  const int64_t total = ceil_div(rows, kTile) * across;
  check(total <= INT32_MAX ? cudaSuccess : cudaErrorInvalidValue, "counting a cast's tiles");
  return {static_cast<uint32_t>(across), static_cast<uint32_t>(total)};
}

// Calls `body(down, across)` with the place of each of this block's tiles, counted in tiles.
template <class Body>
__device__ __forceinline__ void for_each_tile(TileCount tiles, Pass pass, Body body) {
#pragma unroll 1
  for (uint32_t step = blockIdx.x; step < tiles.total; step += gridDim.x) {
    // The closing launch starts where the opening one ended, which is still in L2.
    const uint32_t tile = pass == Pass::Closing ? tiles.total - 1 - step : step;
    body(tile / tiles.across, tile % tiles.across);
  }
}

// Launches each pass of `cast`, with `wave` blocks if there are that many tiles.
template <class Params>
void launch_passes(void (*opening)(Params), void (*closing)(Params), Params params,
                   const Cast& cast, int wave, size_t shared_bytes, cudaStream_t stream) {
  // Even an empty source needs one block, to write the record and zero the sums.
  const int64_t blocks =
      larger<int64_t>(1, smaller<int64_t>(params.tiles.total, smaller(kMaxBlocks, wave)));
  const bool alone = !cast.measure && cast.column_sums == nullptr;
  params.pass = alone ? Pass::Alone : Pass::Opening;
  launch(opening, blocks, shared_bytes, stream, params);
  if (alone) return;
  params.pass = Pass::Closing;
  launch(closing, blocks, shared_bytes, stream, params);
}

// In cast_aligned.cu. `value` is null, or the other half of a gated gradient. Returns false, and
// launches nothing, for a source that has no such kernel.
bool launch_aligned_cast(const Cast& cast, const Cast* value, const Device& device,
                         cudaStream_t stream);

}  // namespace tfp8::cuda
