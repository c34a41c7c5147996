// The FP8 product (gemm) through cuBLASLt, for fprop, dgrad and wgrad alike.
//
// A row-major [r, c] tensor is a column-major c x r matrix. So out[n, m] = left * right^T is
// D = A^T * B with A = right and B = left: the "TN" form, the only one that every card takes.
#include <array>
#include <map>
#include <memory>
#include <stdexcept>

#include "backends/cuda/launchers.h"

namespace tfp8::cuda {
namespace {

constexpr uintptr_t kWorkspaceAlignment = 256;
constexpr size_t kMaxPlans = 2048;

void check_blas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt failed while ") + what + ": " +
                           cublasLtGetStatusName(status));
}

cudaDataType_t cuda_type(Format format) {
  switch (format) {
    case Format::E4M3:
      return CUDA_R_8F_E4M3;
    case Format::E5M2:
      return CUDA_R_8F_E5M2;
  }
  __builtin_unreachable();
}

cudaDataType_t cuda_type(Dtype dtype) {
  if (dtype == Dtype::Float32) return CUDA_R_32F;
  return dtype == Dtype::BFloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

// cublasLtMatmulMatrixScale_t by value, since CUDA 12.8's header names only two of them.
int32_t scale_mode(Grain grain) {
  switch (grain) {
    case Grain::Tensor:
      return 0;  // CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F
    case Grain::Micro:
      return 2;  // CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0
    case Grain::Row:
      return 3;  // CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
    case Grain::Block:
      return 4;  // CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
    case Grain::Tile:
      return 5;  // CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
  }
  __builtin_unreachable();
}

size_t workspace_bytes(const Device& device) { return size_t{device.arch < 90 ? 4U : 32U} << 20; }

// Heuristics assume 256 bytes unless told otherwise. Older libraries check no pointer, so we do.
uint32_t pointer_alignment(const void* pointer, const char* what) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | 256U;
  const auto alignment = static_cast<uint32_t>(address & -address);
  if (alignment < 16) {
    throw std::invalid_argument(std::string("cuBLASLt needs 16-byte alignment, but ") + what +
                                " has " + std::to_string(alignment));
  }
  return alignment;
}

struct Alignments {
  uint32_t a, b, out, bias;
};

template <auto destroy>
struct Destroy {
  template <class T>
  void operator()(T* object) const {
    destroy(object);
  }
};
using Operation = std::unique_ptr<cublasLtMatmulDescOpaque_t, Destroy<cublasLtMatmulDescDestroy>>;
using Layout = std::unique_ptr<cublasLtMatrixLayoutOpaque_t, Destroy<cublasLtMatrixLayoutDestroy>>;
using Preference =
    std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, Destroy<cublasLtMatmulPreferenceDestroy>>;

Layout make_layout(cudaDataType_t type, int64_t rows, int64_t cols, int64_t stride) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_blas(cublasLtMatrixLayoutCreate(&layout, type, rows, cols, stride), "describing a matrix");
  return Layout(layout);
}

// The descriptors and algorithm for one kind of problem. Only pointers change between calls.
class Plan {
 public:
  Plan(const Product& product, const Alignments& alignments, size_t workspace,
       cublasLtHandle_t handle)
      : a_(make_layout(cuda_type(product.right.format), product.k, product.m,
                       product.right.row_stride(product.k))),
        b_(make_layout(cuda_type(product.left.format), product.k, product.n,
                       product.left.row_stride(product.k))),
        out_(make_layout(cuda_type(product.dtype), product.m, product.n, product.m)),
        workspace_(workspace) {
    cublasLtMatmulDesc_t operation = nullptr;
    check_blas(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
               "describing a product");
    operation_.reset(operation);
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(product.fast_accumulation));
    if (product.left.grain != Grain::Tensor) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(product.right.grain));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(product.left.grain));
    }
    // Through 12.8.3 the library's own cache takes MXFP8 for a scalar problem, unless some other
    // attribute differs. This one is otherwise unused.
    if (product.left.grain == Grain::Micro && cublasLtGetVersion() <= 120803) {
      set(CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE, int64_t{1});
    }
    if (product.bias != nullptr) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, cuda_type(product.dtype));
    }
    point_at(product);
    choose_algorithm(alignments, handle);
  }

  bool has_algorithm() const { return found_ > 0; }

  void run(const Product& product, cublasLtHandle_t handle, cudaStream_t stream) {
    point_at(product);
    const float alpha = 1;
    const float beta = product.accumulate ? 1 : 0;
    auto* workspace = static_cast<char*>(product.scratch);
    workspace += -reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment;
    // C and D share a pointer, and so must share one layout object.
    check_blas(
        cublasLtMatmul(handle, operation_.get(), &alpha, product.right.data, a_.get(),
                       product.left.data, b_.get(), &beta, product.out, out_.get(), product.out,
                       out_.get(), &choice_.algo, workspace, workspace_, stream),
        "multiplying");
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(operation_.get(), attribute,
                                              static_cast<const void*>(&value), sizeof(T)),
               "setting a product's attribute");
  }

  void point_at(const Product& product) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.right.scale_inv);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.left.scale_inv);
    if (product.bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }

  void choose_algorithm(const Alignments& alignments, cublasLtHandle_t handle) {
    cublasLtMatmulPreference_t raw = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&raw), "creating preferences");
    const Preference preference(raw);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(raw, attribute, &value, sizeof value),
                 "setting a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments.a);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments.b);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments.out);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments.out);
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), a_.get(), b_.get(), out_.get(),
                                       out_.get(), raw, 1, &choice_, &found_);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
      found_ = 0;
    } else {
      check_blas(status, "choosing an algorithm");
    }
  }

  Layout a_, b_, out_;
  Operation operation_;
  size_t workspace_;
  cublasLtMatmulHeuristicResult_t choice_{};
  int found_ = 0;
};

Plan& plan_for(const Product& product, const Device& device, cublasLtHandle_t handle) {
  pointer_alignment(product.left.scale_inv, "the left scale");
  pointer_alignment(product.right.scale_inv, "the right scale");
  const Alignments alignments{
      pointer_alignment(product.right.data, "the right operand"),
      pointer_alignment(product.left.data, "the left operand"),
      pointer_alignment(product.out, "the output"),
      product.bias == nullptr ? 0 : pointer_alignment(product.bias, "the bias")};
  using Key = std::array<int64_t, 18>;
  const Key key = {product.n,
                   product.m,
                   product.k,
                   product.left.row_stride(product.k),
                   product.right.row_stride(product.k),
                   device.index,
                   device.arch,
                   static_cast<int>(product.left.format),
                   static_cast<int>(product.right.format),
                   static_cast<int>(product.left.grain),
                   static_cast<int>(product.right.grain),
                   static_cast<int>(product.dtype),
                   product.fast_accumulation,
                   product.left.scale_inv == nullptr,
                   alignments.a,
                   alignments.b,
                   alignments.out,
                   alignments.bias};

  // A plan is edited on every call, so autograd's threads each keep their own.
  thread_local std::map<Key, Plan> plans;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  // Token counts vary without end. cuBLASLt's own cache makes the refill cheap.
  if (plans.size() >= kMaxPlans) plans.clear();
  return plans.try_emplace(key, product, alignments, workspace_bytes(device), handle).first->second;
}

}  // namespace

int64_t product_scratch(const Device& device) {
  return static_cast<int64_t>(workspace_bytes(device) + kWorkspaceAlignment);
}

Declined run_cublaslt(const Product& product, const Device& device, cublasLtHandle_t handle,
                      cudaStream_t stream) {
  Plan& plan = plan_for(product, device, handle);
  if (!plan.has_algorithm()) {
    return {true, "cuBLASLt " + std::to_string(device.cublas_version) +
                      " has no FP8 algorithm for some products on sm_" +
                      std::to_string(device.arch) + ", so they run in BF16, which is slower"};
  }
  plan.run(product, handle, stream);
  return {};
}

}  // namespace tfp8::cuda
