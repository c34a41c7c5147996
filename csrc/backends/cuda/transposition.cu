// The transpose of bytes that are in FP8 already. A block turns one tile, as a cast does.
#include "backends/cuda/tile.cuh"

namespace tfp8::cuda {
namespace {

__device__ __forceinline__ uint4 load_bytes(const uint8_t* from, int count) {
  if (count == kPacket && is_aligned(from)) return __ldg(reinterpret_cast<const uint4*>(from));
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    if (i < count) words[i / 4] |= uint32_t{from[i]} << (i % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

__global__ void __launch_bounds__(kThreads) transposition_kernel(const Transposition bytes) {
  const auto tiles_across = static_cast<uint32_t>(ceil_div(bytes.cols, kTile));
  const int64_t tile_row = int64_t{blockIdx.x / tiles_across} * kTile;
  const int64_t tile_col = int64_t{blockIdx.x % tiles_across} * kTile;
  const int64_t col = tile_col + first_col();
  uint4 rows[kThreadRows];
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    const int64_t row = tile_row + first_row() + r;
    const int count = row < bytes.rows ? packet_count(col, bytes.cols) : 0;
    rows[r] = load_bytes(count > 0 ? bytes.input + row * bytes.stride + col : bytes.input, count);
  }
  Columns columns = {};
#pragma unroll
  for (const uint4& row : rows) append_row(row, columns);
  stash_columns(columns, shared<TransposedTile>());
  __syncthreads();
  write_columns(shared<TransposedTile>(), tile_row, tile_col, padded(bytes.rows),
                padded(bytes.cols), bytes.out);
}

}  // namespace

void launch_transposition(const Transposition& transposition, cudaStream_t stream) {
  launch(transposition_kernel,
         ceil_div(transposition.rows, kTile) * ceil_div(transposition.cols, kTile),
         sizeof(TransposedTile), stream, transposition);
}

}  // namespace tfp8::cuda
