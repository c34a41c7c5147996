// Restates both operands of a product, with row, block or tile scales, as MX operands.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

constexpr uint32_t kNanExponent = 0xFF;

// MX holds only powers of two. Any other scale must show, and not be cut to one.
__device__ __forceinline__ uint32_t exponent_of(float scale) {
  const uint32_t bits = __float_as_uint(scale);
  return (bits & 0x807FFFFFU) == 0 ? bits >> 23 : kNanExponent;
}

// A warp writes the 512 bytes of one 128 x 128 tile. A lane's 16 are four rows, 32 apart.
__device__ __forceinline__ void write_exponents(const MxOperand& operand, int64_t k,
                                                uint32_t tile) {
  const ScaleGrid grid{operand.from.grain, padded(operand.rows), k};
  const auto across = static_cast<uint32_t>(grid.tiles_across());
  const int64_t first_row = int64_t{tile / across} * kBlockSide + threadIdx.x % kWarpSize;
  const int64_t col = int64_t{tile % across} * kBlockSide;
  // A one in the byte of each quarter that holds values. The padding must be zero.
  const int64_t quarters = smaller<int64_t>(ceil_div(k - col, kMicroWidth), int{kQuarters});
  const uint32_t used = 0x01010101U >> 8 * (kQuarters - quarters);

  const auto* scales = static_cast<const float*>(operand.from.scale_inv);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t row = first_row + i * kWarpSize;
    if (row < operand.rows) words[i] = used * exponent_of(__ldg(scales + grid.index(row, col)));
  }
  auto* out = reinterpret_cast<uint4*>(operand.exponents) + int64_t{tile} * kWarpSize;
  out[threadIdx.x % kWarpSize] = {words[0], words[1], words[2], words[3]};
}

TFP8_INLINE int64_t tiles_of(const MxOperand& operand, int64_t k) {
  return ceil_div(operand.rows, kBlockSide) * ceil_div(k, kBlockSide);
}

__global__ void __launch_bounds__(kThreads) mx_exponents_kernel(const MxOperands operands) {
  const uint32_t tile = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const auto left_tiles = static_cast<uint32_t>(tiles_of(operands.left, operands.k));
  if (tile < left_tiles) {
    write_exponents(operands.left, operands.k, tile);
  } else if (tile - left_tiles < tiles_of(operands.right, operands.k)) {
    write_exponents(operands.right, operands.k, tile - left_tiles);
  }
}

// A warp copies one row, and appends half a block of zeros.
__global__ void __launch_bounds__(kThreads) mx_widening_kernel(const MxOperands operands) {
  const int64_t line = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const bool left = line < operands.left.rows;
  const int64_t row = left ? line : line - operands.left.rows;
  if (!left && row >= operands.right.rows) return;
  const int64_t quads = operands.k / kPacket;
  const uint8_t* data = left ? operands.left.from.data : operands.right.from.data;
  uint8_t* widened = left ? operands.left.widened : operands.right.widened;
  const int64_t stride =
      left ? operands.left.from.row_stride(operands.k) : operands.right.from.row_stride(operands.k);
  const auto* from = reinterpret_cast<const uint4*>(data + row * stride);
  auto* to = reinterpret_cast<uint4*>(widened) + row * (quads + 1);
#pragma unroll 4
  for (int64_t i = threadIdx.x % kWarpSize; i < quads; i += kWarpSize) to[i] = __ldg(from + i);
  if (threadIdx.x % kWarpSize == 0) to[quads] = {0, 0, 0, 0};
}

}  // namespace

void launch_mx_restatement(const MxOperands& operands, cudaStream_t stream) {
  const auto& [left, right, k] = operands;
  launch(mx_exponents_kernel, ceil_div(tiles_of(left, k) + tiles_of(right, k), kWarps), 0, stream,
         operands);
  if (left.widened == nullptr) return;
  launch(mx_widening_kernel, ceil_div(left.rows + right.rows, kWarps), 0, stream, operands);
}

}  // namespace tfp8::cuda
