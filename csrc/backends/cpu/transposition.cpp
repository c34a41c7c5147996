// The transpose of bytes that are in FP8 already.
#include "backends/cpu/tile.h"

namespace tfp8::cpu::TFP8_ISA {

void transpose_tile(const Transposition& transposition, int64_t row, int64_t col) {
  const int64_t rows = smaller(kTileRows, transposition.rows - row);
  const int64_t cols = smaller(kTileCols, transposition.cols - col);
  alignas(64) uint8_t tile[kTileRows][kTileCols];
  for (int64_t r = 0; r < padded(rows); ++r) {
    const int64_t filled = r < rows ? cols : 0;
    if (filled > 0)
      memcpy(tile[r], transposition.input + (row + r) * transposition.stride + col, filled);
    memset(tile[r] + filled, 0, padded(cols) - filled);
  }
  const int64_t stride = padded(transposition.rows);
  write_transposed<kTileRows, kTileCols>(&tile[0][0], padded(rows), padded(cols),
                                         transposition.out + col * stride + row, stride);
}

}  // namespace tfp8::cpu::TFP8_ISA
