#include "backends/cuda/backend.h"

#include <stdexcept>

#include "backends/cuda/launchers.h"

namespace tfp8::cuda {
namespace {

constexpr int kFirstFp8Arch = 89;
// Older libraries can add the wrong bias to a product with one row.
constexpr size_t kFirstSoundBiasVersion = 120804;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading a device attribute");
  return value;
}

class CudaBackend final : public KernelBackend {
 public:
  CudaBackend(int index, Runtime runtime)
      : runtime_(runtime),
        device_{.index = index,
                .arch = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                        attribute(cudaDevAttrComputeCapabilityMinor, index),
                .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index),
                .cublas_version = cublasLtGetVersion()} {}

  std::string name() const override { return "cuda-sm_" + std::to_string(device_.arch); }

  int64_t cast_scratch(int64_t rows, int64_t cols, bool column_sums) const override {
    return cuda::cast_scratch(rows, cols, column_sums);
  }

  void cast(const Cast& cast) const override { launch_cast(cast, device_, runtime_.stream()); }

  void cast_halves(const Cast& gate, const Cast& value) const override {
    launch_halves(gate, value, device_, runtime_.stream());
  }

  void cast_blocks(const BlockCast& cast) const override {
    launch_block_cast(cast, runtime_.stream());
  }

  void transpose(const Transposition& transposition) const override {
    launch_transposition(transposition, runtime_.stream());
  }

  void produce(const Source& source, void* out) const override {
    launch_produce(source, out, runtime_.stream());
  }

  int64_t product_scratch() const override { return cuda::product_scratch(device_); }

  int64_t product_staging(const Product& product) const override {
    return device_.arch < kFirstFp8Arch ? 0 : cuda::product_staging(product, device_);
  }

  // With FP32 output cuBLASLt takes only a BF16 bias.
  bool adds_bias(Dtype dtype) const override {
    return dtype != Dtype::Float32 && device_.cublas_version >= kFirstSoundBiasVersion;
  }

  bool pads_rows(Grain grain) const override { return product_pads_rows(grain, device_); }

  Declined product(const Product& product) const override {
    if (device_.arch < kFirstFp8Arch) {
      return {true, "this card (sm_" + std::to_string(device_.arch) +
                        ") has no FP8 units, so FP8 values are multiplied as BF16: the numerics of "
                        "FP8 without its speed"};
    }
    return launch_product(product, device_, runtime_.handle(), runtime_.stream());
  }

  // On sm_100 PyTorch's row-scaled grouped product passes its own check, and then traps.
  Grouping grouping() const override {
    return device_.arch / 10 == 9 ? Grouping::Borrowed : Grouping::Padded;
  }

  void combine(const Routed& routed, const float* weights, void* out) const override {
    launch_combination(routed, weights, out, runtime_.stream());
  }

  void dot_rows(const Routed& routed, const void* tokens, float* out) const override {
    launch_row_dots(routed, tokens, out, runtime_.stream());
  }

  void update_scales(const ScaleUpdate& update) const override {
    launch_update(update, runtime_.stream());
  }

  void norm_stats(const NormStats& norm) const override {
    launch_norm_stats(norm, runtime_.stream());
  }

  int64_t norm_strips(int64_t rows, int64_t cols) const override {
    return cuda::norm_strips(rows, cols, device_);
  }

  void norm_backward(const NormBackward& norm) const override {
    launch_norm_backward(norm, device_, runtime_.stream());
  }

  void rotate(const Rotation& rotation) const override {
    launch_rotation(rotation, runtime_.stream());
  }

  void add_residual(const Residual& residual) const override {
    launch_residual(residual, runtime_.stream());
  }

  void adam_step(const AdamRule& rule, std::span<const AdamTensor> tensors) const override {
    launch_adam(rule, tensors, runtime_.stream());
  }

  void cross_entropy(const CrossEntropy& loss) const override {
    launch_cross_entropy(loss, runtime_.stream());
  }

 private:
  Runtime runtime_;
  Device device_;
};

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  // Or PyTorch's next check would find the same error and blame its own kernel.
  static_cast<void>(cudaGetLastError());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    int device = 0;
    check(cudaGetDevice(&device), "finding the current device");
    const std::string arch = std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, device)) +
                             "." +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
    throw std::runtime_error("this build has no code for compute capability " + arch +
                             ". Rebuild it: TORCH_CUDA_ARCH_LIST=" + arch +
                             " pip install --force-reinstall --no-deps --no-cache-dir <source>");
  }
  throw std::runtime_error(std::string("CUDA failed while ") + what + ": " +
                           cudaGetErrorString(status));
}

std::unique_ptr<KernelBackend> make_backend(int device, Runtime runtime) {
  return std::make_unique<CudaBackend>(device, runtime);
}

}  // namespace tfp8::cuda
