// The cast with fine-grained scales. A 128 x 128 tile is produced once, and kept in FP32 while its
// rows and its columns are measured and cast.
#include "backends/cpu/kernels.h"
#include "backends/cpu/tile.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

using Quarters = float[kQuarters];

// MX scales come in whole tiles, and those of lines beyond the operand's must be zero.
void clear_missing_lines(const ScaleGrid& grid, void* scales, int64_t row, int64_t col) {
  if (grid.grain != Grain::Micro || row + kBlockSide <= grid.rows) return;
  memset(static_cast<uint8_t*>(scales) + grid.index(row, col), 0, kBlockSide * sizeof(uint32_t));
}

class Tile {
 public:
  Tile(const BlockCast& cast, int64_t row, int64_t col)
      : cast_(cast),
        grid_(cast.grid()),
        row_(row),
        col_(col),
        rows_(smaller<int64_t>(kBlockSide, cast.source.rows - row)),
        padded_rows_(smaller<int64_t>(kBlockSide, grid_.rows - row)),
        cols_(smaller<int64_t>(kBlockSide, grid_.cols - col)) {
    memset(across_, 0, padded_rows_ * sizeof(Quarters));
    for (float* columns : down_) memset(columns, 0, quarters() * kMicroWidth * sizeof(float));
  }

  // Leaves the amax of each quarter of each line, or for the coarser grains of the whole line.
  void read(bool measure) {
    const Source& source = cast_.source;
    const int64_t count = smaller<int64_t>(kBlockSide, source.cols - col_);
    const RowReader reader(source, col_, count);
    const bool micro = grid_.grain == Grain::Micro;
    float* sums = nullptr;
    if (measure && cast_.strip_sums != nullptr) {
      sums = cast_.strip_sums + row_ / kBlockSide * grid_.cols + col_;
      memset(sums, 0, cols_ * sizeof(float));
    }
    const int64_t width = quarters() * kMicroWidth;
    Ints highest{};
    const auto note = [&](Floats value) {
      const Ints bits = magnitude_bits(value);
      highest = bits > highest ? bits : highest;
    };

    for (int64_t r = 0; r < rows_; ++r) {
      float* values = values_[r];
      prefetch_row(source, row_ + r + 4, col_, count);
      reader.read(row_ + r, values);
      if (count < width) memset(values + count, 0, (width - count) * sizeof(float));
      if (sums != nullptr) add_row(values, cols_, sums);
      if (!measure) {
        for (int64_t i = 0; i < cols_; i += kLanes) note(load<Floats>(values + i));
        continue;
      }

      float* columns = down_[micro ? r / kMicroWidth : 0];
      Floats most{};
      for (int64_t quarter = 0; quarter < quarters(); ++quarter) {
        Floats part{};
#pragma GCC unroll 8
        for (int64_t i = 0; i < kMicroWidth; i += kLanes) {
          const int64_t at = quarter * kMicroWidth + i;
          const auto value = load<Floats>(values + at);
          const Floats size = magnitude(inf_to_nan(value));
          note(value);
          part = maximum(size, part);
          store(columns + at, maximum(size, load<Floats>(columns + at)));
        }
        if (micro) across_[r][quarter] = max_lanes(part);
        most = maximum(part, most);
      }
      if (!micro) across_[r][0] = max_lanes(most);
    }
    finite_ = all_finite(highest);
  }

  void raise_line_amax() const {
    for (int64_t r = 0; r < rows_; ++r) raise(*cast_.amax_of_line(false, row_ + r), across_[r][0]);
    if (cast_.transposed == nullptr) return;
    for (int64_t c = 0; c < cols_; ++c) raise(*cast_.amax_of_line(true, col_ + c), down_[0][c]);
  }

  // Gives each line the amax of all that shares its scale.
  void widen_amax() {
    if (grid_.grain == Grain::Tile) {
      float whole = 0;
      for (int64_t r = 0; r < rows_; ++r) whole = larger(whole, across_[r][0]);
      for (int64_t r = 0; r < padded_rows_; ++r) across_[r][0] = whole;
      for (int64_t c = 0; c < cols_; ++c) down_[0][c] = whole;
    } else if (lines_span_tiles(cast_)) {
      for (int64_t r = 0; r < rows_; ++r) across_[r][0] = *cast_.amax_of_line(false, row_ + r);
      for (int64_t c = 0; c < cols_; ++c) down_[0][c] = *cast_.amax_of_line(true, col_ + c);
    }
  }

  template <Format format>
  void write_data() {
    clear_missing_lines(grid_, cast_.scales, row_, col_);
    for (int64_t r = 0; r < padded_rows_; ++r) {
      grid_.settle(cast_.scales, row_ + r, col_, format, across_[r]);
      uint8_t* out = cast_.data + (row_ + r) * grid_.cols + col_;
      if (r >= rows_) {
        memset(out, 0, cols_);
        continue;
      }
      const float* scales = across_[r];
      encode_row<format>(
          values_[r], cols_, finite_, [=](uint64_t i) { return scales[i / kMicroWidth]; }, out);
    }
  }

  template <Format format>
  void write_transposed_data() {
    const ScaleGrid flipped = cast_.grid(true);
    clear_missing_lines(flipped, cast_.transposed_scales, col_, row_);
    for (int64_t c = 0; c < cols_; ++c) {
      Quarters line = {down_[0][c], down_[1][c], down_[2][c], down_[3][c]};
      flipped.settle(cast_.transposed_scales, col_ + c, row_, format, line);
      for (int quarter = 0; quarter < kQuarters; ++quarter) down_[quarter][c] = line[quarter];
    }
    alignas(64) uint8_t bytes[kBlockSide * kBlockSide];
    for (int64_t r = 0; r < rows_; ++r) {
      const float* scales = down_[r / kMicroWidth];
      encode_row<format>(
          values_[r], cols_, finite_, [=](int64_t i) { return load<Floats>(scales + i); },
          bytes + r * kBlockSide);
    }
    memset(bytes + rows_ * kBlockSide, 0, (padded_rows_ - rows_) * kBlockSide);
    write_transposed<kBlockSide, kBlockSide>(
        bytes, padded_rows_, cols_, cast_.transposed + col_ * grid_.rows + row_, grid_.rows);
  }

 private:
  int64_t quarters() const { return ceil_div(cols_, kMicroWidth); }

  const BlockCast& cast_;
  ScaleGrid grid_;
  int64_t row_, col_, rows_, padded_rows_, cols_;  // `cols_` counts the padding too
  bool finite_ = false;
  // A spare row, since a producer may spill over its last vector.
  alignas(64) float values_[kBlockSide + 1][kBlockSide];
  // Amax at first, then scales. Only the lines that exist are set.
  alignas(64) Quarters across_[kBlockSide];
  alignas(64) float down_[kQuarters][kBlockSide];
};

template <Format format>
void write_tile(const BlockCast& cast, Tile& tile) {
  if (cast.data != nullptr) tile.write_data<format>();
  if (cast.transposed != nullptr) tile.write_transposed_data<format>();
}

}  // namespace

void cast_block_tile(const BlockCast& cast, bool measuring, int64_t row, int64_t col) {
  Tile tile(cast, row, col);
  tile.read(measuring || !lines_span_tiles(cast));
  if (measuring) return tile.raise_line_amax();
  tile.widen_amax();
  const auto write = with_format(cast.format, []<Format format>() { return &write_tile<format>; });
  write(cast, tile);
}

}  // namespace tfp8::cpu::TFP8_ISA
