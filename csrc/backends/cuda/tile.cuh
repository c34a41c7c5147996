// A 128 x 128 tile in a block's hands, as both casts hold it. A thread owns four rows of one
// packet, and eight threads span the width.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/producer.cuh"

namespace tfp8::cuda {

constexpr int kTile = kBlockSide;
constexpr int kThreadRows = 4;
constexpr int kAcross = kTile / kPacket;
static_assert(kThreads * kThreadRows * kPacket == kTile * kTile);

using Columns = uint32_t[kPacket];  // four rows' bytes for each of a thread's columns
using TransposedTile = uint4[kTile][kAcross];
using WarpColumns = float[kWarps][kTile];

__device__ __forceinline__ int first_row() {
  return static_cast<int>(threadIdx.x / kAcross * kThreadRows);
}
__device__ __forceinline__ int first_col() {
  return static_cast<int>(threadIdx.x % kAcross * kPacket);
}

// Where a column's float sits in shared memory, so that neither a packet for each thread nor a
// column for each thread meets a bank conflict.
__device__ __forceinline__ int column_slot(int col) { return col ^ (col / kWarpSize); }

// Calls `consume(r, values)` for this thread's rows, with as many bytes in flight as fit.
// Beside a norm's gains that is `norm_rows` rows.
template <int norm_rows, class T, Producer producer, class Consume>
__device__ __forceinline__ void for_each_row(const PacketReader<T, producer>& reader, int64_t row,
                                             Consume consume) {
  constexpr bool kCopies = producer == Producer::Identity || producer == Producer::Gather;
  constexpr int kAhead = kCopies                                        ? 8 / sizeof(T)
                         : producer == Producer::Norm && sizeof(T) == 2 ? norm_rows
                                                                        : 1;
  Values values;
#pragma unroll 1
  for (int first = 0; first < kThreadRows; first += kAhead) {
    if constexpr (kAhead == 1) {
      reader.read(row + first, values);
      consume(first, values);
    } else {
      Packet<T> packets[kAhead];
#pragma unroll
      for (int r = 0; r < kAhead; ++r) reader.fetch(row + first + r, packets[r]);
#pragma unroll
      for (int r = 0; r < kAhead; ++r) {
        reader.finish(row + first + r, packets[r], values);
        consume(first + r, values);
      }
    }
  }
}

// Inf becomes NaN, which fmaxf ignores and the conversion turns into 0x7F.
__device__ __forceinline__ float inf_to_nan(float value) { return fmaf(value, 0.0F, value); }

// Before sm_89 the conversion is a long routine, and inlining it would triple the time to compile.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
#define TFP8_CONVERSION __noinline__
#else
#define TFP8_CONVERSION __forceinline__
#endif

template <__nv_fp8_interpretation_t format>
__device__ TFP8_CONVERSION uint32_t convert_four(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, format) |
         uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, format)} << 16;
}

template <__nv_fp8_interpretation_t format, class Scaled>
__device__ __forceinline__ uint4 convert(Scaled scaled) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < kPacket; i += 4) {
    words[i / 4] = convert_four<format>(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
  }
  return {words[0], words[1], words[2], words[3]};
}

// `scaled(i)` gives element i of the packet.
template <class Scaled>
__device__ __forceinline__ uint4 to_fp8(Format format, Scaled scaled) {
  switch (format) {
    case Format::E4M3:
      return convert<__NV_E4M3>(scaled);
    case Format::E5M2:
      return convert<__NV_E5M2>(scaled);
  }
  __builtin_unreachable();
}

// Shifts each byte in at the top of its column's word: a transpose with no computed index.
__device__ __forceinline__ void append_row(uint4 bytes, Columns& columns) {
  const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    columns[i] = __byte_perm(columns[i], words[i / 4], 0x4321 + (i % 4 << 12));
  }
}

// The same from all four rows at once, in half the instructions.
__device__ __forceinline__ void transpose_rows(const uint4 (&rows)[kThreadRows], Columns& columns) {
  const auto square = [&](int first, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    const uint32_t upper_left = __byte_perm(a, b, 0x5140), upper_right = __byte_perm(a, b, 0x7362);
    const uint32_t lower_left = __byte_perm(c, d, 0x5140), lower_right = __byte_perm(c, d, 0x7362);
    columns[first] = __byte_perm(upper_left, lower_left, 0x5410);
    columns[first + 1] = __byte_perm(upper_left, lower_left, 0x7632);
    columns[first + 2] = __byte_perm(upper_right, lower_right, 0x5410);
    columns[first + 3] = __byte_perm(upper_right, lower_right, 0x7632);
  };
  square(0, rows[0].x, rows[1].x, rows[2].x, rows[3].x);
  square(4, rows[0].y, rows[1].y, rows[2].y, rows[3].y);
  square(8, rows[0].z, rows[1].z, rows[2].z, rows[3].z);
  square(12, rows[0].w, rows[1].w, rows[2].w, rows[3].w);
}

// The XOR spreads a warp over all 32 banks, and keeps each 16-byte group together.
__device__ __forceinline__ void stash_columns(const Columns& columns, TransposedTile& tile) {
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    auto* line = reinterpret_cast<uint32_t*>(tile[first_col() + i]);
    line[(threadIdx.x / kAcross) ^ (threadIdx.x % kAcross * 4)] = columns[i];
  }
}

// After a barrier. `rows` and `cols` are the padded sizes before transposing.
__device__ __forceinline__ void write_columns(const TransposedTile& tile, int64_t tile_row,
                                              int64_t tile_col, int64_t rows, int64_t cols,
                                              uint8_t* out) {
  const int across = static_cast<int>(threadIdx.x % kAcross);
  const int64_t row = tile_row + first_col();
#pragma unroll
  for (int step = 0; step < kTile; step += kThreads / kAcross) {
    const int line = step + static_cast<int>(threadIdx.x / kAcross);
    if (tile_col + line < cols && row < rows) {
      *reinterpret_cast<uint4*>(out + (tile_col + line) * rows + row) =
          tile[line][across ^ (line / kPacket)];
    }
  }
}

// Combines `values` with those of the lane `distance` away. Each of the two finishes half of them.
template <int size, class Combine>
__device__ __forceinline__ void fold(const float (&values)[2 * size], int distance, Combine combine,
                                     float (&out)[size]) {
  const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
  for (int i = 0; i < size; ++i) {
    const float kept = upper ? values[size + i] : values[i];
    const float sent = upper ? values[i] : values[size + i];
    out[i] = combine(kept, __shfl_xor_sync(kWholeWarp, sent, distance));
  }
}

// Combines each column over the warp's sixteen rows. Four lanes share a packet's columns, and each
// ends up with a quarter of them.
template <class Combine>
__device__ __forceinline__ void stash_by_warp(const Values& values, WarpColumns& out,
                                              Combine combine) {
  float half[kPacket / 2], quarter[kPacket / 4];
  fold(values, 2 * kAcross, combine, half);
  fold(half, kAcross, combine, quarter);
  const int first = first_col() + static_cast<int>(threadIdx.x % kWarpSize / kAcross) * kPacket / 4;
#pragma unroll
  for (int i = 0; i < kPacket / 4; ++i) {
    out[threadIdx.x / kWarpSize][column_slot(first + i)] = quarter[i];
  }
}

__device__ __forceinline__ void stash_sums(const Values& sums, WarpColumns& out) {
  stash_by_warp(sums, out, [](float a, float b) { return a + b; });
}

// After a barrier. `strip` holds the sums of this row of tiles.
__device__ __forceinline__ void write_sums(const WarpColumns& sums, int64_t tile_col, int64_t cols,
                                           float* strip) {
  if (threadIdx.x >= kTile || tile_col + threadIdx.x >= cols) return;
  float sum = 0;
#pragma unroll
  for (const auto& warp : sums) sum += warp[column_slot(static_cast<int>(threadIdx.x))];
  strip[tile_col + threadIdx.x] = sum;
}

}  // namespace tfp8::cuda
