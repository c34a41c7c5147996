// What the per-tensor and the fine-grained cast both do to a tile.
#pragma once

#include "cpu/producer.h"

namespace tfp8::cpu::TFP8_ISA {

inline void add_row(const float* values, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(sums + i, load<Floats>(sums + i) + load<Floats>(values + i));
  }
}

// Goes through a small buffer so that each line of the output is written whole, once: with a
// power-of-two stride the sixteen lines would evict each other.
template <int64_t tile_rows, int64_t tile_cols>
void write_transposed(const uint8_t* tile, int64_t rows, int64_t cols, uint8_t* out,
                      int64_t out_stride) {
  alignas(64) uint8_t lines[16][tile_rows];
  for (int64_t col = 0; col < cols; col += 16) {
    for (int64_t row = 0; row < rows; row += 16) {
      transpose16(tile + row * tile_cols + col, tile_cols, &lines[0][row], tile_rows);
    }
    for (int64_t i = 0; i < 16; ++i) {
      uint8_t* line = out + (col + i) * out_stride;
      for (int64_t row = 0; row < rows; row += 16) store(line + row, load<Bytes16>(&lines[i][row]));
    }
  }
}

// The hardware prefetcher cannot guess the jump to the next row of a tile.
inline void prefetch_row(const Source& source, int64_t row, int64_t col, int64_t count) {
  if (row >= source.rows) return;
  const char* start = static_cast<const char*>(source.row_data(row)) + col * size_of(source.dtype);
  for (int64_t i = 0; i < count * size_of(source.dtype); i += 64) __builtin_prefetch(start + i);
}

}  // namespace tfp8::cpu::TFP8_ISA
