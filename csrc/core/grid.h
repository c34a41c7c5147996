// Fine-grained scales: which elements share one, and where cuBLASLt expects to find it.
#pragma once

#include "core/scale.h"

namespace tfp8 {

enum class Grain : int {
  Tensor,  // one ScaleRecord
  Row,     // floats [rows]
  Block,   // 1 x 128: floats [blocks, rows]
  Tile,    // 128 x 128: floats [row tiles, blocks rounded up to 4]
  Micro,   // 1 x 32: exponent bytes, 512 for each 128 x 128 tile
};

constexpr int kBlockSide = 128;
constexpr int kMicroWidth = 32;
constexpr int kQuarters = kBlockSide / kMicroWidth;

TFP8_INLINE constexpr int64_t alignment_of(Grain grain) {
  return grain == Grain::Micro ? kMicroWidth : kOperandAlignment;
}

TFP8_INLINE constexpr int64_t padded(int64_t size, Grain grain) {
  return (size + alignment_of(grain) - 1) & -alignment_of(grain);
}

// The smallest power of two that brings `amax` inside the format, as a biased exponent. Both
// formats end at 1.75 times a power of two, so any larger mantissa carries into the exponent.
//
// The mantissa of 1.75 is 0x600000, and adding 0x1FFFFF stops just short of a carry. So in E4M3 an
// amax of 448 = 1.75 * 2^8 gives 135 - 8 = 127, for an inverse scale of 1. One of 449 carries,
// and gives 128, for an inverse scale of 2.
TFP8_INLINE uint32_t block_exponent(float amax, Format format) {
  uint32_t bits = 0;
  memcpy(&bits, &amax, sizeof bits);
  const int exponent = static_cast<int>((bits + 0x1FFFFFU) >> 23);
  return amax == 0 ? 127 : larger(1, exponent - facts_of(format).top_exponent);
}

// The inverse scales of one operand.
struct ScaleGrid {
  Grain grain;
  int64_t rows, cols;  // padded

  TFP8_INLINE int64_t tiles_down() const { return ceil_div(rows, kBlockSide); }
  TFP8_INLINE int64_t tiles_across() const { return ceil_div(cols, kBlockSide); }

  TFP8_INLINE int64_t bytes() const {
    if (grain == Grain::Tensor) return sizeof(float);
    if (grain == Grain::Row) return 4 * rows;
    if (grain == Grain::Block) return 4 * tiles_across() * rows;
    if (grain == Grain::Tile) return 4 * tiles_down() * round_up(tiles_across(), 4);
    return 512 * tiles_down() * tiles_across();
  }

  // The index of the scale that covers an element.
  //
  // Under Micro, a tile's 512 bytes are 32 lines of 16. Line r holds the four scales of row r, and
  // then those of rows r + 32, r + 64 and r + 96. So in the first tile, the scale of row 70 and
  // column 100, which lies in the last quarter, is byte 16 * 6 + 4 * 2 + 3 = 107.
  TFP8_INLINE int64_t index(int64_t row, int64_t col) const {
    if (grain == Grain::Row) return row;
    if (grain == Grain::Block) return (col >> 7) * rows + row;
    if (grain == Grain::Tile) return (row >> 7) * round_up(tiles_across(), 4) + (col >> 7);
    const int64_t tile = (row >> 7) * tiles_across() + (col >> 7);
    return 512 * tile + 16 * (row & 31) + 4 * (row >> 5 & 3) + (col >> 5 & 3);
  }

  // 1 for Grain::Tensor, whose scale need not be a power of two and so cannot be folded in.
  TFP8_INLINE float foldable(const void* scales, int64_t row, int64_t col) const {
    if (grain == Grain::Tensor) return 1;
    return grain == Grain::Micro
               ? from_exponent(static_cast<const uint8_t*>(scales)[index(row, col)])
               : static_cast<const float*>(scales)[index(row, col)];
  }

  // For one line of the 128 x 128 tile that starts at `col`: stores its inverse scales, and turns
  // the amax of each quarter into the scale to cast with. Unless Micro, the four must be equal.
  // The biased exponents of a power of two and of its inverse add up to 254.
  TFP8_INLINE void settle(void* scales, int64_t row, int64_t col, Format format,
                          float (&quarters)[kQuarters]) const {
    if (grain == Grain::Micro) {
      uint32_t bytes = 0;
      for (int i = 0; i < kQuarters; ++i) {
        const uint32_t exponent = block_exponent(quarters[i], format);
        // The padding must be zero, and so is any empty block.
        bytes |= (quarters[i] == 0 ? 0 : exponent) << 8 * i;
        quarters[i] = from_exponent(254 - exponent);
      }
      if (scales != nullptr) static_cast<uint32_t*>(scales)[index(row, col) / 4] = bytes;
      return;
    }
    const uint32_t exponent = block_exponent(quarters[0], format);
    for (float& scale : quarters) scale = from_exponent(254 - exponent);
    if (scales == nullptr || row >= rows) return;
    if ((grain == Grain::Row && col > 0) || (grain == Grain::Tile && row % kBlockSide > 0)) return;
    float* slot = static_cast<float*>(scales) + index(row, col);
    *slot = from_exponent(exponent);
    if (grain == Grain::Tile && col + kBlockSide >= cols) {
      for (int64_t block = tiles_across(); block % 4 != 0; ++block) *++slot = 0;
    }
  }
};

}  // namespace tfp8
