// What the per-tensor and the fine-grained cast both do to a tile.
#pragma once

#include "backends/cpu/producer.h"

namespace tfp8::cpu::TFP8_ISA {

// `scale(i)` gives the scales of the vector at i. `count` is a multiple of 16.
template <Format format, class Scale>
TFP8_INLINE void encode_row(const float* values, int64_t count, bool finite, Scale scale,
                            uint8_t* out) {
  int64_t i = 0;
  for (; finite && i + 2 * kLanes <= count; i += 2 * kLanes) {
    const PairBytes mixed = finite_to_fp8<format>(
        load<Floats>(values + i) * scale(i), load<Floats>(values + i + kLanes) * scale(i + kLanes));
    store(out + i, unzip(mixed, std::make_integer_sequence<int, kLanes>()));
  }
  for (; i < count; i += kLanes) {
    store(out + i, to_fp8<format>(inf_to_nan(load<Floats>(values + i)) * scale(i)));
  }
}

// Magnitudes order like their bits, with inf and NaN above all the rest.
TFP8_INLINE Ints magnitude_bits(Floats value) { return as<Ints>(magnitude(value)); }

TFP8_INLINE bool all_finite(Ints magnitudes) {
  const Ints is_bad = (magnitudes >= 0x7F800000) & 0x3F800000;
  return max_lanes(as<Floats>(is_bad)) == 0;
}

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
  if (source.producer == Producer::Gather) row = source.token_of(row);
  if (row < 0) return;
  const char* start = static_cast<const char*>(source.at(row, col));
  for (int64_t i = 0; i < count * size_of(source.dtype); i += 64) __builtin_prefetch(start + i);
}

}  // namespace tfp8::cpu::TFP8_ISA
