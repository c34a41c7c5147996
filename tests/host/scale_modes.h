// cuBLASLt's scale modes, from NVIDIA's documented contract: layouts, and who may use them.
#pragma once

#include <cublasLt.h>

#include <cmath>

#include "card.h"

namespace host {

struct Scales {
  int32_t mode;
  const void* data;
  int64_t lines, k;  // m for A, n for B

  bool is_scalar() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F; }
  bool is_outer() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; }
  bool is_vec128() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F; }
  bool is_blk128() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F; }
  bool is_mx() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0; }

  int64_t span() const { return is_mx() ? 32 : is_vec128() || is_blk128() ? 128 : k; }
  int64_t blocks() const { return (k + span() - 1) / span(); }
  int64_t padded_blocks() const { return (blocks() + 3) / 4 * 4; }

  uint8_t exponent(int64_t r, int64_t b) const {
    const int64_t tile = r / 128 * (padded_blocks() / 4) + b / 4;
    return static_cast<const uint8_t*>(
        data)[512 * tile + 16 * (r % 32) + 4 * (r % 128 / 32) + b % 4];
  }

  float at(int64_t r, int64_t b) const {
    if (mode == card.misread_mode) r = 0;
    if (is_mx()) return exponent(r, b) == 0xFF ? NAN : std::ldexp(1.0F, exponent(r, b) - 127);
    const auto* values = static_cast<const float*>(data);
    if (is_outer()) return values[r];
    if (is_vec128()) return values[b * lines + r];
    if (is_blk128()) return values[r / 128 * padded_blocks() + b];
    return values == nullptr ? 1 : *values;
  }

  bool padding_is_zero() const {
    for (int64_t r = 0; r < (lines + 127) / 128 * 128; ++r) {
      for (int64_t b = r < lines ? blocks() : 0; b < padded_blocks(); ++b) {
        if (exponent(r, b) != 0) return false;
      }
    }
    return true;
  }
};

// Null if the pair is allowed. `set_apart` is the attribute that keeps MXFP8 from scalar problems
// in an old library's cache.
inline const char* broken_rule(const Scales& a, const Scales& b, bool set_apart) {
  if (a.is_scalar() && b.is_scalar()) return nullptr;
  if (a.mode == card.refused_mode && !a.is_scalar()) return "this card refuses the mode";
  for (const Scales& scales : {a, b}) {
    if (scales.data == nullptr || reinterpret_cast<uintptr_t>(scales.data) % 16 != 0) {
      return "vector scales must be given, and aligned to 16 bytes";
    }
  }
  if (a.is_mx() || b.is_mx()) {
    if (a.mode != b.mode) return "MX scales are for both operands";
    if (card.arch < 100 || card.cublas_version < (card.arch == 120 ? 120804 : 120800)) {
      return "MX scales need Blackwell, and on sm_120 CUDA 12.8 Update 1";
    }
    if (card.cublas_version <= 120803 && !set_apart) return "this cache confuses MX with scalars";
    if (a.k % 32 != 0) return "MX scales are only known to work on whole blocks";
    return a.padding_is_zero() && b.padding_is_zero() ? nullptr : "MX padding must be zero";
  }
  if (card.arch != 90 || card.cublas_version < 120900) {
    return "outer and 128 scales need sm_90 and CUDA 12.9";
  }
  if (a.is_outer() || b.is_outer()) {
    return a.mode == b.mode ? nullptr : "outer scales are for both operands";
  }
  const bool paired =
      (a.is_vec128() && (b.is_vec128() || b.is_blk128())) || (a.is_blk128() && b.is_vec128());
  if (!paired) return "128 scales pair with each other, but not block with block";
  return a.lines % 8 == 0 && b.lines % (b.is_vec128() ? 8 : 4) == 0
             ? nullptr
             : "128 scales need m and n in multiples of 8";
}

}  // namespace host
