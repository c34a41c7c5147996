// The cast with one scale (quantize and transpose), for any source. cast_aligned.cu takes the
// common ones first, and gives the same bytes.
#include "backends/cuda/cast_passes.cuh"

namespace tfp8::cuda {
namespace {

// Sets the register budget, and the grid that fills the card in one wave. These are the most that
// need no spills: Blackwell's code takes a few more registers, and so does widening FP16.
// Before sm_89 the conversion is a call, which takes some too.
template <class T>
__host__ __device__ constexpr int resident_blocks(Producer producer, int arch) {
  if (producer == Producer::ActivationGrad) return sizeof(T) == 4 || arch < 89 ? 1 : 2;
  return std::is_same_v<T, __half> && producer == Producer::Activation && arch >= 120 ? 1 : 2;
}

struct Params {
  Cast cast;
  TileCount tiles;
  Pass pass;
};

struct Shared {
  TransposedTile transposed;
  WarpColumns sums;
  float maxima[kWarps];
};

// A thread's share of one tile.
struct Share {
  Columns columns = {};
  Values sums = {};
};

__device__ __forceinline__ void consume_row(const Cast& cast, const Duty& duty, int64_t row,
                                            int64_t col, Values& values, Share& share,
                                            float& amax) {
  if (duty.sums) {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) share.sums[i] += values[i];
  }
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    values[i] = inf_to_nan(values[i]);
    amax = fmaxf(amax, fabsf(values[i]));
  }
  if (!duty.writes) return;

  const uint4 bytes = to_fp8(cast.rule.format, [&](int i) { return values[i] * duty.scale; });
  const int64_t cols = padded(cast.source.cols);
  if (cast.data != nullptr && row < padded(cast.source.rows) && col < cols) {
    *reinterpret_cast<uint4*>(cast.data + row * cols + col) = bytes;
  }
  append_row(bytes, share.columns);
}

// Passes the threads' shares through shared memory to the transposed copy and the strip's sums.
__device__ __forceinline__ void exchange(const Cast& cast, const Duty& duty, uint32_t down,
                                         uint32_t across, Share& share) {
  const bool transposes = duty.writes && cast.transposed != nullptr;
  if (!transposes && !duty.sums) return;
  Shared& memory = shared<Shared>();
  if (transposes) stash_columns(share.columns, memory.transposed);
  if (duty.sums) stash_sums(share.sums, memory.sums);
  __syncthreads();

  const int64_t tile_row = int64_t{down} * kTile, tile_col = int64_t{across} * kTile;
  const int64_t cols = padded(cast.source.cols);
  if (transposes) {
    write_columns(memory.transposed, tile_row, tile_col, padded(cast.source.rows), cols,
                  cast.transposed);
  }
  if (duty.sums) {
    write_sums(memory.sums, tile_col, cols, strip_sums(cast) + down * cols);
  }
  __syncthreads();
}

template <class T, Producer producer>
__global__ void __launch_bounds__(kThreads, resident_blocks<T>(producer, kCompiledArch))
    cast_kernel(const __grid_constant__ Params params) {
  const Cast& cast = params.cast;
  const Duty duty = begin_pass(cast, params.pass, shared<Shared>().maxima);
  if (!duty.reads) return;
  float amax = 0;
  for_each_tile(params.tiles, params.pass, [&](uint32_t down, uint32_t across) {
    const int64_t row = int64_t{down} * kTile + first_row();
    const int64_t col = int64_t{across} * kTile + first_col();
    Share share;
    for_each_row<2>(PacketReader<T, producer>(cast.source, col), row, [&](int r, Values& values) {
      consume_row(cast, duty, row + r, col, values, share, amax);
    });
    exchange(cast, duty, down, across, share);
  });
  end_pass(cast, params.pass, amax, shared<Shared>().maxima);
}

}  // namespace

int64_t cast_scratch(int64_t rows, int64_t cols, bool column_sums) {
  return kMaxBlocks + (column_sums ? ceil_div(rows, kTile) * padded(cols) : 0);
}

void launch_cast(const Cast& cast, const Device& device, cudaStream_t stream) {
  if (launch_aligned_cast(cast, nullptr, device, stream)) return;
  const Params params{cast, count_tiles(cast.source.rows, cast.source.cols), Pass::Opening};
  with_source</*may_gather=*/false>(cast.source, [&]<class T, Producer producer>() {
    const int wave = device.multiprocessors * resident_blocks<T>(producer, device.arch);
    constexpr auto kKernel = cast_kernel<T, producer>;
    launch_passes(kKernel, kKernel, params, cast, wave, sizeof(Shared), stream);
  });
}

void launch_halves(const Cast& gate, const Cast& value, const Device& device, cudaStream_t stream) {
  if (launch_aligned_cast(gate, &value, device, stream)) return;
  launch_cast(gate, device, stream);
  launch_cast(value, device, stream);
}

}  // namespace tfp8::cuda
