// The product (gemv or skinny gemm) for a few tokens, as in decoding, which is bound by reading the
// E4M3 weight. Each weight row streams through registers once: nothing of it is transposed or
// packed.
#include "backends/cpu/kernels.h"
#include "backends/cpu/product.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

// One load. It is decoded in place as 16-bit lanes, even bytes apart from odd ones, and the tokens
// are shuffled to match.
constexpr int64_t kStep = 4 * kLanes;
using Codes = uint8_t __attribute__((vector_size(kStep)));

constexpr int64_t kMaxTokens = 16;
constexpr int64_t kTokensAtOnce = 4;
constexpr int64_t kGroup = 16;  // outputs that are written together

// A multiple of 4 KiB would put every token in the same cache sets.
int64_t token_stride(const Product& product) { return round_up(product.k, 2 * kStep) + kStep; }

template <Format format>
void pack_tokens(const Product& product, float* to) {
  const Rows left(product.left, product.n, product.k);
  for (int64_t row = 0; row < product.n; ++row, to += token_stride(product)) {
    for (int64_t k = 0; k < product.k; k += kStep) {
      alignas(64) float values[kStep] = {};
      for (int64_t i = 0; i < kStep && k + i < product.k; i += kLanes) {
        const float scale_inv = left.scale_inv(row, k + i);
        store(values + i, load_fp8<format>(left.at(row, k + i)) * scale_inv);
      }
#pragma GCC unroll 32
      for (int64_t i = 0; i < kStep / 2; ++i) {
        to[k + i] = values[2 * i];
        to[k + kStep / 2 + i] = values[2 * i + 1];
      }
    }
  }
}

// As FP16, and so 2^8 too small. NaN comes out finite: the caller looks for it.
template <int part>
TFP8_INLINE Floats decode(Codes codes) {
  const auto pairs = as<Pairs>(codes);
  const Pairs halves = ((part < 2 ? pairs * 256 : pairs) >> 1) & -0x4080;
  return from_half(half_of<Shorts, part % 2>(halves));
}

bool holds_nan(const uint8_t* codes, int64_t count) {
  return memchr(codes, 0x7F, count) != nullptr || memchr(codes, 0xFF, count) != nullptr;
}

// `count` tokens against `rows` weight rows, into out[token][row]. `span` weights share a scale
// that is folded into them. With 0 none is: a row's scale waits for its sum.
template <int count, int rows, int span>
void multiply_rows(const float* tokens, int64_t stride, const Rows& weight, int64_t first,
                   float (*out)[kGroup], int64_t out_col) {
  const int64_t depth = weight.grid.cols;
  const uint8_t* data = weight.at(first, 0);
  Floats sums[rows][count] = {};
  float scale_inv[rows][2] = {};  // for each half of a step
  Codes highest{};

  const auto step = [&](int64_t k, const uint8_t* from,
                        int64_t row_stride) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int r = 0; r < rows; ++r) {
      if constexpr (span == kBlockSide) {
        if (k % span == 0) scale_inv[r][0] = weight.scale_inv(first + r, k);
      } else if constexpr (span == kMicroWidth) {
        scale_inv[r][0] = weight.scale_inv(first + r, k);
        if (span < kStep) scale_inv[r][1] = weight.scale_inv(first + r, k + span);
      }
      const auto codes = load<Codes>(from + r * row_stride);
      const Codes unsigned_codes = codes | 0x80;
      highest = unsigned_codes > highest ? unsigned_codes : highest;
      const Floats parts[] = {decode<0>(codes), decode<1>(codes), decode<2>(codes),
                              decode<3>(codes)};
#pragma GCC unroll 4
      for (int64_t part = 0; part < 4; ++part) {
        const Floats values =
            span == 0 ? parts[part] : parts[part] * scale_inv[r][span < kStep ? part % 2 : 0];
#pragma GCC unroll 4
        for (int t = 0; t < count; ++t) {
          const auto token = load<Floats>(tokens + t * stride + k + part * kLanes);
          sums[r][t] = multiply_add(values, token, sums[r][t]);
        }
      }
    }
  };

  // The rows after these follow in memory, and are fetched in address order meanwhile.
  const bool has_next = first + 2 * int64_t{rows} <= weight.grid.rows;
  const uint8_t* ahead = has_next ? weight.at(first + rows, 0) : data;
  int64_t k = 0;
  for (; k + kStep <= depth; k += kStep) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows * kStep; i += 64) __builtin_prefetch(ahead + rows * k + i, 0, 2);
    step(k, data + k, weight.stride);
  }
  if (k < depth) {
    uint8_t tail[rows][kStep] = {};
    for (int r = 0; r < rows; ++r) memcpy(tail[r], weight.at(first + r, k), depth - k);
    step(k, tail[0], kStep);
  }

  const auto is_nan = as<Words>(highest == 0xFF);
  uint32_t suspect = 0;
  for (int lane = 0; lane < kLanes; ++lane) suspect |= is_nan[lane];
#pragma GCC unroll 4
  for (int r = 0; r < rows; ++r) {
    const float of_row = weight.grid.grain == Grain::Row ? weight.scale_inv(first + r, 0) : 1;
    const bool nan = suspect != 0 && holds_nan(weight.at(first + r, 0), depth);
#pragma GCC unroll 4
    for (int t = 0; t < count; ++t) {
      out[t][out_col + r] = nan ? __builtin_nanf("") : sum_lanes(sums[r][t]) * of_row * 256;
    }
  }
}

template <int rows, int span, int most>
TFP8_INLINE void multiply_tokens(int64_t count, auto... arguments) {
  if (count >= most) return multiply_rows<most, rows, span>(arguments...);
  if constexpr (most > 1) multiply_tokens<rows, span, most - 1>(count, arguments...);
}

template <int rows, int most, int span>
void multiply_columns(const Product& product, const Block& block, const float* tokens) {
  const Rows weight(product.right, product.m, product.k);
  const int64_t stride = token_stride(product);
  for (int64_t col = block.col; col < block.col + block.cols; col += kGroup) {
    alignas(64) float sums[kMaxTokens][kGroup];
    for (int64_t r = 0; r < kGroup; r += rows) {
      for (int64_t t = 0; t < product.n; t += most) {
        multiply_tokens<rows, span, most>(product.n - t, tokens + t * stride, stride, weight,
                                          col + r, sums + t, r);
      }
    }
    with_dtype(product.dtype, [&]<Dtype dtype>() {
      const Epilogue<dtype> epilogue(product);
      for (int64_t t = 0; t < product.n; ++t) {
        for (int64_t i = 0; i < kGroup; i += kLanes) {
          epilogue.write(t, col + i, load<Floats>(sums[t] + i));
        }
      }
    });
  }
}

template <int span>
void multiply_scaled(const Product& product, const Block& block, const float* tokens) {
  // As many sums as leave registers for decoding.
  if (product.n <= 2) return multiply_columns<4, 2, span>(product, block, tokens);
  multiply_columns<kLanes / 4, kTokensAtOnce, span>(product, block, tokens);
}

// The rows of a tile share their scales, so the few tokens take those in place of the many weights.
void multiply_tiles(const Product& product, const Block& block, float* tokens) {
  const Rows weight(product.right, product.m, product.k);
  const int64_t stride = token_stride(product);
  const int64_t end = block.col + block.cols;
  float* scaled = tokens + product.n * stride;
  for (int64_t col = block.col; col < end; col = round_up(col + 1, kBlockSide)) {
    for (int64_t k = 0; k < round_up(product.k, kStep); k += kLanes) {
      const float scale_inv = weight.scale_inv(col, k);
      for (int64_t at = k; at < product.n * stride; at += stride) {
        store(scaled + at, load<Floats>(tokens + at) * scale_inv);
      }
    }
    const int64_t cols = smaller(end, round_up(col + 1, kBlockSide)) - col;
    multiply_scaled<0>(product, {block.row, block.rows, col, cols}, scaled);
  }
}

void multiply(const Product& product, const Block& block, float* tokens) {
  const auto pack =
      with_format(product.left.format, []<Format format>() { return &pack_tokens<format>; });
  pack(product, tokens);
  switch (product.right.grain) {
    case Grain::Tensor:
    case Grain::Row:
      return multiply_scaled<0>(product, block, tokens);
    case Grain::Tile:
      return multiply_tiles(product, block, tokens);
    case Grain::Block:
      return multiply_scaled<kBlockSide>(product, block, tokens);
    case Grain::Micro:
      return multiply_scaled<kMicroWidth>(product, block, tokens);
  }
}

}  // namespace

const ProductKernel kFewRows = {
    .row_step = kMaxTokens,
    .col_step = kGroup,
    .max_rows = kMaxTokens,
    .max_cols = INT32_MAX,
    .scratch_floats = [](const Product& product) { return 2 * product.n * token_stride(product); },
    .run = multiply,
};

}  // namespace tfp8::cpu::TFP8_ISA
