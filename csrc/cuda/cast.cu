// The cast, in at most two launches of one kernel.
//
//   opening  reads the source once: amax, column sums and, if the scale is stored, both layouts.
//   closing  settles the scale from that amax and adds up the column sums. It reads the source only
//            for current scaling, or when the guard finds the stored scale stale.
//
// Blocks hand over partial results rather than use atomics, so nothing needs zeroing first and the
// bias gradient is deterministic.
#include <cuda_fp8.h>

#include "cuda/producer.cuh"

namespace tfp8::cuda {
namespace {

// A thread owns four rows of one packet; eight threads span a tile's width.
constexpr int kTile = 128;
constexpr int kThreadRows = 4;
constexpr int kAcross = kTile / kPacket;
static_assert(kThreads * kThreadRows * kPacket == kTile * kTile);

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
  uint4 transposed[kTile][kAcross];
  float sums[kWarps][kTile];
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
  uint32_t columns[kPacket] = {};  // four rows' bytes for each column
  Values sums = {};
};

template <__nv_fp8_interpretation_t format>
__device__ __forceinline__ uint4 to_fp8(const Values& values, float scale) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kPacket; i += 2) {
    const float2 pair = {values[i] * scale, values[i + 1] * scale};
    words[i / 4] |= uint32_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, format)} << (i % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ __forceinline__ void consume_row(const Cast& cast, const Outputs& out, float scale,
                                            int64_t row, int64_t col, Values& values, Share& share,
                                            float& amax) {
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    share.sums[i] += values[i];
    // Inf becomes NaN, which fmaxf ignores and the conversion turns into 0x7F.
    values[i] = fmaf(values[i], 0.0F, values[i]);
    amax = fmaxf(amax, fabsf(values[i]));
  }
  if (out.data == nullptr && out.transposed == nullptr) return;

  const uint4 bytes = cast.rule.format == Format::E4M3 ? to_fp8<__NV_E4M3>(values, scale)
                                                       : to_fp8<__NV_E5M2>(values, scale);
  const int64_t cols = padded(cast.source.cols);
  if (out.data != nullptr && row < padded(cast.source.rows) && col < cols) {
    *reinterpret_cast<uint4*>(out.data + row * cols + col) = bytes;
  }

  // Shift each byte in at the top of its column's word: a transpose with no computed index.
  const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    share.columns[i] = __byte_perm(share.columns[i], words[i / 4], 0x4321 + (i % 4 << 12));
  }
}

// Passes the threads' shares through shared memory to the transposed copy and the strip's sums.
__device__ __forceinline__ void exchange(const Source& source, const Outputs& out, int64_t tile_row,
                                         int64_t tile_col, Share& share) {
  Shared& memory = shared<Shared>();
  const int across = static_cast<int>(threadIdx.x % kAcross);
  const int down = static_cast<int>(threadIdx.x / kAcross);
  if (out.transposed != nullptr) {
    // The XOR spreads a warp over all 32 banks, and keeps each 16-byte group together.
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      auto* line = reinterpret_cast<uint32_t*>(memory.transposed[across * kPacket + i]);
      line[down ^ (across * 4)] = share.columns[i];
    }
  }
  if (out.strip_sums != nullptr) {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      float sum = share.sums[i];
      sum += __shfl_xor_sync(kWholeWarp, sum, kAcross);
      sum += __shfl_xor_sync(kWholeWarp, sum, 2 * kAcross);
      if (threadIdx.x % kWarpSize < kAcross) {
        memory.sums[threadIdx.x / kWarpSize][across * kPacket + (i ^ across / 2)] = sum;
      }
    }
  }
  __syncthreads();

  const int64_t rows = padded(source.rows);
  const int64_t cols = padded(source.cols);
  if (out.transposed != nullptr) {
#pragma unroll
    for (int line = down; line < kTile; line += kThreads / kAcross) {
      const int64_t row = tile_row + across * kPacket;
      if (tile_col + line < cols && row < rows) {
        *reinterpret_cast<uint4*>(out.transposed + (tile_col + line) * rows + row) =
            memory.transposed[line][across ^ (line / kPacket)];
      }
    }
  }
  if (out.strip_sums != nullptr && threadIdx.x < kTile && tile_col + threadIdx.x < cols) {
    float sum = 0;
#pragma unroll
    for (const auto& warp : memory.sums) sum += warp[threadIdx.x ^ (threadIdx.x / (2 * kPacket))];
    out.strip_sums[tile_row / kTile * cols + tile_col + threadIdx.x] = sum;
  }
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
    const int64_t row = tile_row + threadIdx.x / kAcross * kThreadRows;
    const int64_t col = tile_col + threadIdx.x % kAcross * kPacket;
    const PacketReader<T, producer> reader(source, col);
    Share share;
    Values values;

    // Keep as many bytes in flight as the registers allow.
    constexpr int kAhead = producer == Producer::Identity                 ? 8 / sizeof(T)
                           : producer == Producer::Norm && sizeof(T) == 2 ? 2
                                                                          : 1;
#pragma unroll 1
    for (int first = 0; first < kThreadRows; first += kAhead) {
      if constexpr (kAhead == 1) {
        reader.read(row + first, values);
        consume_row(pass.cast, out, scale, row + first, col, values, share, amax);
      } else {
        Packet<T> packets[kAhead];
#pragma unroll
        for (int r = 0; r < kAhead; ++r) reader.fetch(row + first + r, packets[r]);
#pragma unroll
        for (int r = 0; r < kAhead; ++r) {
          reader.finish(row + first + r, packets[r], values);
          consume_row(pass.cast, out, scale, row + first + r, col, values, share, amax);
        }
      }
    }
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
  const bool measured = cast.rule.source == ScaleSource::Measured;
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
