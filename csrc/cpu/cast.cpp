// The cast: one read of a tile gives both layouts, its amax and its column sums.
#include "cpu/kernels.h"
#include "cpu/tile.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

Floats measure_row(const float* values, int64_t count, Floats amax) {
  // Separate maxima for each vector of a 16-wide step shorten the dependency chain.
  constexpr int64_t kChains = kOperandAlignment / kLanes;
  Floats most[kChains] = {};
  for (int64_t i = 0; i < count; i += kOperandAlignment) {
    for (int64_t j = 0; j < kChains; ++j) {
      most[j] = maximum(magnitude(inf_to_nan(load<Floats>(values + i + j * kLanes))), most[j]);
    }
  }
  for (const Floats& chain : most) amax = maximum(chain, amax);
  return amax;
}

template <Format format>
Floats cast_row(const float* values, int64_t count, float scale, uint8_t* out, Floats amax) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = inf_to_nan(load<Floats>(values + i));
    amax = maximum(magnitude(value), amax);
    store(out + i, to_fp8<format>(value * scale));
  }
  return amax;
}

}  // namespace

float cast_tile(const CastPass& pass, int64_t row, int64_t col) {
  const Source& source = *pass.source;
  const int64_t all_rows = padded(source.rows);
  const int64_t all_cols = padded(source.cols);
  const int64_t rows = smaller(kTileRows, all_rows - row);
  const int64_t cols = smaller(kTileCols, all_cols - col);
  const int64_t real_cols = smaller(kTileCols, source.cols - col);
  const RowReader reader(source, col, real_cols);
  const auto cast = pass.format == Format::E4M3 ? cast_row<Format::E4M3> : cast_row<Format::E5M2>;

  float* sums = nullptr;
  if (pass.strip_sums != nullptr) {
    sums = pass.strip_sums + row / kTileRows * all_cols + col;
    memset(sums, 0, cols * sizeof(float));
  }

  alignas(64) uint8_t tile[kTileRows * kTileCols];
  Stretch stretch;
  Floats amax{};
  for (int64_t i = 0; i < rows; ++i) {
    uint8_t* data = pass.data == nullptr ? nullptr : pass.data + (row + i) * all_cols + col;
    // When decoding, fifteen rows in sixteen are padding.
    if (!source.has_row(row + i)) {
      if (data != nullptr) memset(data, 0, cols);
      if (pass.transposed != nullptr) memset(tile + i * kTileCols, 0, cols);
      continue;
    }
    prefetch_row(source, row + i + 2, col, real_cols);
    reader.read(row + i, stretch.values);
    if (sums != nullptr) add_row(stretch.values, cols, sums);
    if (pass.transposed != nullptr) {
      amax = cast(stretch.values, cols, pass.scale, tile + i * kTileCols, amax);
      if (data != nullptr) memcpy(data, tile + i * kTileCols, cols);
    } else if (data != nullptr) {
      amax = cast(stretch.values, cols, pass.scale, data, amax);
    } else {
      amax = measure_row(stretch.values, cols, amax);
    }
  }
  if (pass.transposed != nullptr) {
    write_transposed<kTileRows, kTileCols>(tile, rows, cols, pass.transposed + col * all_rows + row,
                                           all_rows);
  }
  return max_lanes(amax);
}

void finish_sums(const Cast& cast, int64_t col) {
  const int64_t count = smaller(kTileCols, cast.source.cols - col);
  Stretch total{};
  for (int64_t strip = 0; strip < ceil_div(cast.source.rows, kTileRows); ++strip) {
    add_row(cast.scratch + strip * padded(cast.source.cols) + col, padded(count), total.values);
  }
  write_floats(total.values, cast.column_sums, cast.sums_dtype, col, count);
}

void produce_row(const Source& source, int64_t row, void* out) {
  Stretch stretch;
  for (int64_t col = 0; col < source.cols; col += kTileCols) {
    const int64_t count = smaller(kTileCols, source.cols - col);
    RowReader(source, col, count).read(row, stretch.values);
    write_floats(stretch.values, out, source.dtype, row * source.cols + col, count);
  }
}

}  // namespace tfp8::cpu::TFP8_ISA
