// The cast (quantize and transpose): one read of a tile gives both layouts, its amax and its column
// sums.
#include "backends/cpu/kernels.h"
#include "backends/cpu/tile.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

TFP8_INLINE Ints higher(Ints a, Ints b) { return a > b ? a : b; }

// Each of these raises `amax`, and writes bytes if `out` is given.
template <Format format>
void cast_floats(const float* values, int64_t count, float scale, uint8_t* out, Floats& amax) {
  Ints highest{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kLanes) {
    highest = higher(highest, magnitude_bits(load<Floats>(values + i)));
  }
  const bool finite = all_finite(highest);
  if (finite) amax = maximum(as<Floats>(highest), amax);
  for (int64_t i = 0; !finite && i < count; i += kLanes) {
    amax = maximum(magnitude(inf_to_nan(load<Floats>(values + i))), amax);
  }
  if (out != nullptr)
    encode_row<format>(values, count, finite, [=](int64_t) { return scale; }, out);
}

// Straight from memory, in whole vectors of pairs. Returns false, to be done over, on inf or NaN.
template <Format format>
bool cast_bfloat16(const char* from, int64_t count, float scale, uint8_t* out, Floats& amax) {
  Pairs highest{};
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const auto pairs = load<Words>(from + 2 * i);
    const Pairs size = as<Pairs>(pairs) & 0x7FFF;
    highest = size > highest ? size : highest;
    if (out == nullptr) continue;
    store(out + i, finite_to_fp8<format>(as<Floats>(pairs << 16) * scale,
                                         as<Floats>(pairs & 0xFFFF0000U) * scale));
  }
  const Ints bits = higher(as<Ints>(as<Words>(highest) << 16), as<Ints>(highest) & -0x10000);
  if (!all_finite(bits)) return false;
  amax = maximum(as<Floats>(bits), amax);
  return true;
}

// Columns [col, col + count) of a row that exists, and their padding.
template <Format format>
void cast_stretch(const CastPass& pass, const RowReader& reader, int64_t row, int64_t col,
                  int64_t count, float* sums, uint8_t* out, Floats& amax) {
  const Source& source = *pass.source;
  const bool in_place = source.producer == Producer::Identity && count % (2 * kLanes) == 0 &&
                        count == padded(count) && sums == nullptr &&
                        col + count <= source.part_end(col);
  if (in_place) {
    const char* from = static_cast<const char*>(source.at(row, col));
    if (source.dtype == Dtype::Float32) {
      return cast_floats<format>(reinterpret_cast<const float*>(from), count, pass.scale, out,
                                 amax);
    }
    if (source.dtype == Dtype::BFloat16 &&
        cast_bfloat16<format>(from, count, pass.scale, out, amax)) {
      return;
    }
  }
  Stretch stretch;
  reader.read(row, stretch.values);
  if (sums != nullptr) add_row(stretch.values, padded(count), sums);
  cast_floats<format>(stretch.values, padded(count), pass.scale, out, amax);
}

auto stretch_caster(Format format) {
  return with_format(format, []<Format chosen>() { return &cast_stretch<chosen>; });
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
  const auto cast = stretch_caster(pass.format);

  float* sums = nullptr;
  if (pass.strip_sums != nullptr) {
    sums = pass.strip_sums + row / kTileRows * all_cols + col;
    memset(sums, 0, cols * sizeof(float));
  }

  alignas(64) uint8_t tile[kTileRows * kTileCols];
  Floats amax{};
  for (int64_t i = 0; i < rows; ++i) {
    uint8_t* data = pass.data == nullptr ? nullptr : pass.data + (row + i) * all_cols + col;
    if (!source.has_row(row + i)) {
      if (data != nullptr) memset(data, 0, cols);
      if (pass.transposed != nullptr) memset(tile + i * kTileCols, 0, cols);
      continue;
    }
    prefetch_row(source, row + i + 2, col, real_cols);
    uint8_t* out = pass.transposed != nullptr ? tile + i * kTileCols : data;
    cast(pass, reader, row + i, col, real_cols, sums, out, amax);
    if (data != nullptr && out != data) memcpy(data, out, cols);
  }
  if (pass.transposed != nullptr) {
    write_transposed<kTileRows, kTileCols>(tile, rows, cols, pass.transposed + col * all_rows + row,
                                           all_rows);
  }
  return max_lanes(amax);
}

float cast_row(const CastPass& pass, int64_t row) {
  const Source& source = *pass.source;
  uint8_t* data = pass.data == nullptr ? nullptr : pass.data + row * padded(source.cols);
  if (!source.has_row(row)) {
    if (data != nullptr) memset(data, 0, padded(source.cols));
    return 0;
  }
  const auto cast = stretch_caster(pass.format);
  Floats amax{};
  for (int64_t col = 0; col < source.cols; col += kTileCols) {
    const int64_t count = smaller(kTileCols, source.cols - col);
    // The hardware prefetcher stops at each page's end.
    const int64_t ahead = col + 2 * kTileCols;
    const int64_t next =
        ahead < source.cols ? ahead : (ahead - source.cols) / kTileCols * kTileCols;
    prefetch_row(source, row + (ahead < source.cols ? 0 : 1), next,
                 smaller(kTileCols, source.cols - next));
    cast(pass, RowReader(source, col, count), row, col, count, nullptr,
         data == nullptr ? nullptr : data + col, amax);
  }
  return max_lanes(amax);
}

void finish_sums(const StripSums& sums, int64_t col) {
  const int64_t count = smaller(kTileCols, sums.cols - col);
  Stretch total;
  memset(total.values, 0, padded(count) * sizeof(float));
  for (int64_t strip = 0; strip < sums.count; ++strip) {
    add_row(sums.strips + strip * sums.stride + col, padded(count), total.values);
  }
  write_floats(total.values, sums.out, sums.dtype, col, count);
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
