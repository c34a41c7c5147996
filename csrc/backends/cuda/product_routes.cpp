// How the scales of a product (gemm) reach the tensor cores. cuBLASLt takes row and block scales on
// sm_90 only, but ours are powers of two, so other cards can be given the same product in other
// terms.
#include "backends/cuda/launchers.h"

namespace tfp8::cuda {
namespace {

enum class Route {
  Direct,
  AsMx,         // each scale is repeated for every 32 values that it covers
  ScaledAfter,  // the bare bytes are multiplied, and a kernel of ours scales the sums
  Missing,
};

Route route_for(const Device& device, Grain grain, bool free_scales = false) {
  const bool has_mx = device.arch >= 100 && (device.arch < 120 || device.cublas_version >= 120804);
  if (grain == Grain::Tensor) return Route::Direct;
  if (grain == Grain::Micro) return has_mx ? Route::Direct : Route::Missing;
  if (device.arch == 90 && device.cublas_version >= 120900) return Route::Direct;
  if (has_mx && !free_scales) return Route::AsMx;
  // Block scales change along the contracted axis, so they cannot wait for the sum.
  return grain == Grain::Row ? Route::ScaledAfter : Route::Missing;
}

// Where one operand's MX form lies in the staging memory.
struct MxRoom {
  // Less would narrow cuBLASLt's choice of kernels.
  static constexpr int64_t kAlignment = 256;
  int64_t scale_bytes, data_bytes;

  MxRoom(int64_t rows, int64_t k)
      : scale_bytes(ScaleGrid{Grain::Micro, rows, k}.bytes()),
        // MX takes whole blocks only, so a last half block means a wider copy.
        data_bytes(k % kMicroWidth == 0 ? 0
                                        : round_up(rows * padded(k, Grain::Micro), kAlignment)) {}

  int64_t bytes() const { return scale_bytes + data_bytes; }
};

MxOperand mx_operand(const Fp8Operand& operand, int64_t rows, int64_t k, uint8_t* staging) {
  const MxRoom room(rows, k);
  return {.from = operand,
          .rows = rows,
          .exponents = staging,
          .widened = room.data_bytes > 0 ? staging + room.scale_bytes : nullptr};
}

Fp8Operand restated(const MxOperand& operand) {
  const bool in_place = operand.widened == nullptr;
  return {.data = in_place ? operand.from.data : operand.widened,
          .format = operand.from.format,
          .grain = Grain::Micro,
          .scale_inv = operand.exponents,
          .stride = in_place ? operand.from.stride : 0};
}

Declined multiply_as_mx(Product product, const Device& device, cublasLtHandle_t handle,
                        cudaStream_t stream) {
  auto* for_left = static_cast<uint8_t*>(product.staging);
  uint8_t* for_right = for_left + MxRoom(product.n, product.k).bytes();
  const MxOperands operands{.left = mx_operand(product.left, product.n, product.k, for_left),
                            .right = mx_operand(product.right, product.m, product.k, for_right),
                            .k = product.k};
  launch_mx_restatement(operands, stream);
  product.left = restated(operands.left);
  product.right = restated(operands.right);
  product.k = padded(product.k, Grain::Micro);
  return run_cublaslt(product, device, handle, stream);
}

// A power of two changes no rounding, so the sums can wait in the output if nothing is to be added
// before they are rounded. FP16 lacks the range.
bool sums_fit_in_output(const Product& product) {
  return product.dtype != Dtype::Float16 && product.bias == nullptr && !product.accumulate &&
         !product.right.free_scales;
}

Declined multiply_then_scale(const Product& product, const Device& device, cublasLtHandle_t handle,
                             cudaStream_t stream) {
  Product bare = product;
  for (Fp8Operand* operand : {&bare.left, &bare.right}) {
    operand->grain = Grain::Tensor;
    operand->scale_inv = nullptr;
  }
  bare.bias = nullptr;
  bare.accumulate = false;
  if (!sums_fit_in_output(product)) {
    bare.dtype = Dtype::Float32;
    bare.out = product.staging;
  }
  Declined answer = run_cublaslt(bare, device, handle, stream);
  if (!answer.declined) launch_row_scaling({product, bare.out, bare.dtype}, stream);
  return answer;
}

}  // namespace

bool product_pads_rows(Grain grain, const Device& device) {
  // The 128 modes take `n` in multiples of 4, and as the stride between blocks of scales.
  return (grain == Grain::Block || grain == Grain::Tile) &&
         route_for(device, grain) == Route::Direct;
}

int64_t product_staging(const Product& product, const Device& device) {
  switch (route_for(device, product.left.grain, product.right.free_scales)) {
    case Route::AsMx:
      return MxRoom(product.n, product.k).bytes() + MxRoom(product.m, product.k).bytes();
    case Route::ScaledAfter:
      return sums_fit_in_output(product) ? 0 : product.n * product.m * size_of(Dtype::Float32);
    case Route::Direct:
    case Route::Missing:
      break;
  }
  return 0;
}

Declined launch_product(const Product& product, const Device& device, cublasLtHandle_t handle,
                        cudaStream_t stream) {
  switch (route_for(device, product.left.grain, product.right.free_scales)) {
    case Route::Direct:
      return run_cublaslt(product, device, handle, stream);
    case Route::AsMx:
      return multiply_as_mx(product, device, handle, stream);
    case Route::ScaledAfter:
      return multiply_then_scale(product, device, handle, stream);
    case Route::Missing:
      break;
  }
  if (product.right.free_scales) {
    return {true, "cuBLASLt " + std::to_string(device.cublas_version) +
                      " cannot apply free block scales on sm_" + std::to_string(device.arch) +
                      ", so this checkpoint's weights take two BF16 products each. For speed, at "
                      "the cost of a second rounding, revert the model and freeze it again"};
  }
  const std::string scales = product.left.grain == Grain::Micro ? "MX" : "block";
  return {true, "cuBLASLt " + std::to_string(device.cublas_version) + " has no " + scales +
                    " scales on sm_" + std::to_string(device.arch) +
                    ", so FP8 values are multiplied as BF16: the recipe's numerics without its "
                    "speed"};
}

}  // namespace tfp8::cuda
