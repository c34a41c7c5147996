// The cast with fine-grained scales. A block measures its tile, settles a scale for each row and
// column, and reads the tile again, now from cache, to write both layouts.
//
// Only row scales span tiles. They take a launch before this one, which just measures.
#include "backends/cuda/tile.cuh"

namespace tfp8::cuda {
namespace {

// The most that need no spills.
template <class T>
__host__ __device__ constexpr int resident_blocks(Producer producer) {
  return !std::is_same_v<T, __nv_bfloat16> && producer == Producer::ActivationGrad ? 1 : 2;
}

struct Pass {
  BlockCast cast;
  bool measuring;
};

struct Shared {
  TransposedTile transposed;
  WarpColumns sums, column_amax;
  float rows[kQuarters][kTile + 1];  // amax, then scales. The odd stride avoids bank conflicts.
  float column_scales[kQuarters][kTile];
  float maxima[kWarps];
};

template <class T, Producer producer>
__device__ __forceinline__ void measure(const BlockCast& cast,
                                        const PacketReader<T, producer>& reader, int64_t tile_row,
                                        int64_t tile_col) {
  Shared& memory = shared<Shared>();
  // A norm's gains leave no registers for sums, and its output is never a gradient.
  const bool summing = producer != Producer::Norm && cast.strip_sums != nullptr;
  Values columns = {};
  Values sums = {};
  for_each_row<1>(reader, tile_row + first_row(), [&](int r, const Values& values) {
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      const float size = fabsf(inf_to_nan(values[i]));
      amax = fmaxf(amax, size);
      columns[i] = fmaxf(columns[i], size);
      sums[i] += values[i];
    }
    amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, 1));
    if (threadIdx.x % 2 == 0) memory.rows[first_col() / kMicroWidth][first_row() + r] = amax;
  });
  stash_by_warp(columns, memory.column_amax, [](float a, float b) { return fmaxf(a, b); });
  if (summing) stash_sums(sums, memory.sums);
  __syncthreads();
  if (summing) {
    const int64_t cols = cast.grid().cols;
    write_sums(memory.sums, tile_col, cols, cast.strip_sums + tile_row / kTile * cols);
  }
}

// Half the threads take a row each, and half a column.
__device__ __forceinline__ void settle(const Pass& pass, int64_t tile_row, int64_t tile_col) {
  const BlockCast& cast = pass.cast;
  Shared& memory = shared<Shared>();
  const bool flipped = threadIdx.x >= kTile;
  const int line = static_cast<int>(threadIdx.x % kTile);
  const int slot = column_slot(line);
  const int64_t row = (flipped ? tile_col : tile_row) + line;

  float quarters[kQuarters] = {};
  float amax = 0;
  if (cast.grain == Grain::Row && !pass.measuring) {
    amax = *cast.amax_of_line(flipped, row);
  } else {
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) {
      const int warp = 2 * i;
      quarters[i] = flipped
                        ? fmaxf(memory.column_amax[warp][slot], memory.column_amax[warp + 1][slot])
                        : memory.rows[i][line];
      amax = fmaxf(amax, quarters[i]);
    }
  }
  if (pass.measuring) {
    // Non-negative floats order like their bits.
    atomicMax(reinterpret_cast<unsigned*>(cast.amax_of_line(flipped, row)), __float_as_uint(amax));
    return;
  }
  if (cast.grain == Grain::Tile) amax = block_max(amax, memory.maxima);
  if (cast.grain != Grain::Micro) quarters[0] = amax;

  cast.grid(flipped).settle(flipped ? cast.transposed_scales : cast.scales, row,
                            flipped ? tile_row : tile_col, cast.format, quarters);
#pragma unroll
  for (int i = 0; i < kQuarters; ++i) {
    (flipped ? memory.column_scales[i][slot] : memory.rows[i][line]) = quarters[i];
  }
  __syncthreads();
}

template <class Reader>
__device__ __forceinline__ void write(const BlockCast& cast, const Reader& reader, int64_t tile_row,
                                      int64_t tile_col) {
  Shared& memory = shared<Shared>();
  const ScaleGrid grid = cast.grid();
  const int64_t row = tile_row + first_row();
  const int64_t col = tile_col + first_col();
  const float* column_scales = memory.column_scales[first_row() / kMicroWidth];
  Columns columns = {};
  for_each_row<1>(reader, row, [&](int r, Values& values) {
#pragma unroll
    for (float& value : values) value = inf_to_nan(value);
    if (cast.data != nullptr && row + r < grid.rows && col < grid.cols) {
      const float scale = memory.rows[first_col() / kMicroWidth][first_row() + r];
      *reinterpret_cast<uint4*>(cast.data + (row + r) * grid.cols + col) =
          to_fp8(cast.format, [&](int i) { return values[i] * scale; });
    }
    if (cast.transposed == nullptr) return;
    const auto scaled = [&](int i) {
      return values[i] * column_scales[column_slot(first_col() + i)];
    };
    append_row(to_fp8(cast.format, scaled), columns);
  });
  if (cast.transposed == nullptr) return;
  stash_columns(columns, memory.transposed);
  __syncthreads();
  write_columns(memory.transposed, tile_row, tile_col, grid.rows, grid.cols, cast.transposed);
}

template <class T, Producer producer>
__global__ void __launch_bounds__(kThreads, resident_blocks<T>(producer))
    block_cast_kernel(const __grid_constant__ Pass pass) {
  const BlockCast& cast = pass.cast;
  const auto tiles_across = static_cast<uint32_t>(ceil_div(cast.source.cols, kTile));
  // After a measuring launch, start where it ended, which is still in L2.
  const bool measured = cast.grain == Grain::Row && !pass.measuring;
  const uint32_t tile = measured ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int64_t tile_row = int64_t{tile / tiles_across} * kTile;
  const int64_t tile_col = int64_t{tile % tiles_across} * kTile;
  const PacketReader<T, producer> reader(cast.source, tile_col + first_col());

  if (!measured) measure(cast, reader, tile_row, tile_col);
  settle(pass, tile_row, tile_col);
  if (!pass.measuring) write(cast, reader, tile_row, tile_col);
}

}  // namespace

void launch_block_cast(const BlockCast& cast, cudaStream_t stream) {
  const int64_t tiles = cast.grid().tiles_down() * cast.grid().tiles_across();
  with_source(cast.source, [&]<class T, Producer producer>() {
    for (const bool measuring : {true, false}) {
      if (measuring && cast.grain != Grain::Row) continue;
      launch(block_cast_kernel<T, producer>, tiles, sizeof(Shared), stream, Pass{cast, measuring});
    }
  });
}

}  // namespace tfp8::cuda
