// A strict cuBLASLt for FP8, written from NVIDIA's documented contract. It reads the real library's
// descriptors, refuses whatever the chosen card and version forbid, and multiplies column-major.
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "card.h"
#include "scale_modes.h"

namespace {

using host::card;

struct Refusal {
  cublasStatus_t status;
  const char* rule;
};
std::string last_refusal;
std::string kept_products;

void require(bool holds, const char* rule, cublasStatus_t status = CUBLAS_STATUS_NOT_SUPPORTED) {
  if (!holds) throw Refusal{status, rule};
}

template <class T, class Get, class Object, class Attribute>
T read(Get get, Object object, Attribute attribute) {
  T value{};
  size_t written = 0;
  require(object != nullptr && get(object, attribute, static_cast<void*>(&value), sizeof value,
                                   &written) == CUBLAS_STATUS_SUCCESS,
          "every descriptor must be given", CUBLAS_STATUS_INVALID_VALUE);
  return value;
}

bool aligned(const void* pointer, uint64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}
bool is_fp8(int type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
int64_t size_of(int type) { return is_fp8(type) ? 1 : type == CUDA_R_32F ? 4 : 2; }

float load(const void* base, int type, int64_t index) {
  if (type == CUDA_R_8F_E4M3)
    return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(base)[index]);
  if (type == CUDA_R_8F_E5M2)
    return static_cast<float>(static_cast<const __nv_fp8_e5m2*>(base)[index]);
  if (type == CUDA_R_16BF) return static_cast<const __nv_bfloat16*>(base)[index];
  if (type == CUDA_R_16F) return static_cast<const __half*>(base)[index];
  return static_cast<const float*>(base)[index];
}

void store(void* base, int type, int64_t index, float value) {
  if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(base)[index] = value;
  if (type == CUDA_R_16F) static_cast<__half*>(base)[index] = value;
  if (type == CUDA_R_32F) static_cast<float*>(base)[index] = value;
}

struct Matrix {
  int type;
  int64_t rows, cols, ld;

  explicit Matrix(cublasLtMatrixLayout_t layout)
      : type(read<int32_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_TYPE)),
        rows(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_ROWS)),
        cols(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_COLS)),
        ld(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_LD)) {
    require(read<int32_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_ORDER) ==
                CUBLASLT_ORDER_COL,
            "matrices must be in column order");
    require(rows > 0 && cols > 0, "empty problems are undefined", CUBLAS_STATUS_INVALID_VALUE);
    require(ld >= rows, "a leading dimension must cover its rows", CUBLAS_STATUS_INVALID_VALUE);
    require(ld * size_of(type) % 16 == 0 && rows * size_of(type) % 16 == 0,
            "rows and leading dimensions must be multiples of 16 bytes");
  }
};

struct Problem {
  cublasLtMatmulDesc_t operation;
  Matrix a, b, c, d;

  template <class T>
  T get(cublasLtMatmulDescAttributes_t attribute) const {
    return read<T>(cublasLtMatmulDescGetAttribute, operation, attribute);
  }
  bool a_transposed() const { return get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T; }
  bool b_transposed() const { return get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T; }
  int64_t k() const { return a_transposed() ? a.rows : a.cols; }
  host::Scales a_scales() const {
    return {get<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE),
            get<const void*>(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER), d.rows, k()};
  }
  host::Scales b_scales() const {
    return {get<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE),
            get<const void*>(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER), d.cols, k()};
  }
  const void* bias() const {
    const bool used = get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
    return used ? get<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER) : nullptr;
  }

  // Ties an algorithm to the problem that it was chosen for.
  uint64_t signature() const {
    uint64_t hash = 0;
    for (const Matrix* matrix : {&a, &b, &c, &d}) {
      for (const int64_t field : {int64_t{matrix->type}, matrix->rows, matrix->cols, matrix->ld}) {
        hash = hash * 1000003 + field;
      }
    }
    for (const host::Scales& scales : {a_scales(), b_scales()}) {
      hash = (hash * 8 + scales.mode) * 2 + static_cast<int>(scales.data != nullptr);
    }
    return hash * 4 + 2 * static_cast<int>(bias() != nullptr) +
           get<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM);
  }

  void check() const {
    require(card.arch >= 89, "FP8 needs sm_89 or newer", CUBLAS_STATUS_ARCH_MISMATCH);
    require(get<int32_t>(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) == CUBLAS_COMPUTE_32F &&
                get<int32_t>(CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_32F,
            "compute and scale types must be FP32");
    require((a_transposed() && !b_transposed()) || card.arch == 100,
            "only sm_100 takes other layouts than TN");
    require(is_fp8(a.type) && is_fp8(b.type), "A and B must be FP8");
    require(a.type != CUDA_R_8F_E5M2 || b.type != CUDA_R_8F_E5M2, "E5M2 cannot multiply E5M2");
    require(
        c.type == d.type && (d.type == CUDA_R_16BF || d.type == CUDA_R_16F || d.type == CUDA_R_32F),
        "C and D must share a type: BF16, FP16 or FP32");
    require((a_transposed() ? a.cols : a.rows) == d.rows &&
                (b_transposed() ? b.rows : b.cols) == d.cols &&
                (b_transposed() ? b.cols : b.rows) == k() && c.rows == d.rows && c.cols == d.cols,
            "the sizes must agree", CUBLAS_STATUS_INVALID_VALUE);
    check_scales();
    check_epilogue();
  }

  void check_scales() const {
    for (const auto unset :
         {CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER,
          CUBLASLT_MATMUL_DESC_AMAX_D_POINTER}) {
      require(get<const void*>(unset) == nullptr, "only FP8 output has a scale or an amax");
    }
    for (const auto scale :
         {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER}) {
      const bool strict = card.cublas_version >= 120900 && card.cublas_version < 130201;
      require(aligned(get<const void*>(scale), strict ? 16 : 4), "scales must be aligned");
    }
    const char* broken = host::broken_rule(
        a_scales(), b_scales(), get<int64_t>(CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE) != 0);
    require(broken == nullptr, broken);
  }

  void check_epilogue() const {
    const auto epilogue = get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE);
    require(epilogue == CUBLASLT_EPILOGUE_DEFAULT || epilogue == CUBLASLT_EPILOGUE_BIAS,
            "only the default and bias epilogues are safe");
    if (epilogue == CUBLASLT_EPILOGUE_DEFAULT) return;
    require(bias() != nullptr && aligned(bias(), 16), "the bias must be aligned");
    require(get<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE) ==
                (d.type == CUDA_R_16F ? CUDA_R_16F : CUDA_R_16BF),
            "the bias must be FP16 for FP16 output, and otherwise BF16");
    require(card.cublas_version >= 120804 || (d.rows > 1 && d.cols > 1),
            "this version adds a wrong bias when m or n is 1");
  }
};

// What a heuristic query promised.
struct Algorithm {
  uint64_t signature, workspace;
  uint32_t alignment[4];
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

// Rows of op(A), or columns of op(B), with k contiguous.
std::vector<float> unpack(const void* data, const Matrix& matrix, bool k_is_rows) {
  float table[256];
  for (int code = 0; code < 256; ++code) table[code] = load(&code, matrix.type, 0);
  std::vector<float> values(matrix.rows * matrix.cols);
  for (int64_t col = 0; col < matrix.cols; ++col) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      values[k_is_rows ? col * matrix.rows + row : row * matrix.cols + col] =
          table[static_cast<const uint8_t*>(data)[col * matrix.ld + row]];
    }
  }
  return values;
}

float dot(const float* a, const float* b, int64_t k) {
  float sums[8] = {};
  for (int64_t i = 0; i + 8 <= k; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += a[i + j] * b[i + j];
  }
  float total = 0;
  for (int64_t i = k / 8 * 8; i < k; ++i) total += a[i] * b[i];
  for (const float sum : sums) total += sum;
  return total;
}

// Hopper: 32 products and the running sum are aligned to the largest and cut to a few bits. Without
// fast accumulation, the sum moves to FP32 after every 128 products.
float coarse_dot(const float* a, const float* b, int64_t k, bool fast) {
  double total = 0;
  double sum = 0;
  for (int64_t first = 0; first < k; first += 32) {
    const int64_t end = std::min(k, first + 32);
    double largest = std::fabs(sum);
    for (int64_t i = first; i < end; ++i) largest = std::fmax(largest, std::fabs(a[i] * b[i]));
    int exponent = 0;
    std::frexp(largest, &exponent);
    const double step = std::ldexp(1.0, exponent - static_cast<int>(card.accumulator_bits));
    sum = std::trunc(sum / step) * step;
    for (int64_t i = first; i < end; ++i) sum += std::trunc(a[i] * b[i] / step) * step;
    if (!fast && end % 128 == 0) total += std::exchange(sum, 0);
  }
  return static_cast<float>(total + sum);
}

void multiply(const Problem& problem, float alpha, const void* a, const void* b, float beta,
              const void* c, void* d) {
  const std::vector<float> rows = unpack(a, problem.a, problem.a_transposed());
  const std::vector<float> cols = unpack(b, problem.b, !problem.b_transposed());
  const host::Scales scales_a = problem.a_scales();
  const host::Scales scales_b = problem.b_scales();
  const bool fast = problem.get<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM) != 0;
  const auto bias_type = problem.get<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  const void* bias = problem.bias();
  const int64_t k = problem.k();
  for (int64_t j = 0; j < problem.d.cols; ++j) {
    for (int64_t i = 0; i < problem.d.rows; ++i) {
      float value = 0;
      for (int64_t first = 0, span = scales_a.span(); first < k; first += span) {
        const float* row = &rows[i * k + first];
        const float* col = &cols[j * k + first];
        const int64_t count = std::min(span, k - first);
        const float sum =
            card.accumulator_bits == 0 ? dot(row, col, count) : coarse_dot(row, col, count, fast);
        value += sum * scales_a.at(i, first / span) * scales_b.at(j, first / span);
      }
      value *= alpha;
      if (beta != 0 && card.ignores_beta == 0)
        value += beta * load(c, problem.c.type, j * problem.c.ld + i);
      if (bias != nullptr) value += load(bias, bias_type, i);
      store(d, problem.d.type, j * problem.d.ld + i, card.wrong_products != 0 ? NAN : value);
    }
  }
}

// One line of JSON. Some of these change no result here, and would show only on a card.
std::string describe(const Problem& problem, float alpha, float beta, size_t workspace_bytes) {
  std::ostringstream line;
  line << R"({"alpha": )" << alpha << R"(, "beta": )" << beta;
  const auto number = [&](const char* name, int64_t value) {
    line << R"(, ")" << name << R"(": )" << value;
  };
  number("workspace", static_cast<int64_t>(workspace_bytes));
  number("fast_accum", problem.get<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM));
  for (const auto& [name, attribute] : {
           std::pair{"compute_type", CUBLASLT_MATMUL_DESC_COMPUTE_TYPE},
           std::pair{"scale_type", CUBLASLT_MATMUL_DESC_SCALE_TYPE},
           std::pair{"pointer_mode", CUBLASLT_MATMUL_DESC_POINTER_MODE},
           std::pair{"transa", CUBLASLT_MATMUL_DESC_TRANSA},
           std::pair{"transb", CUBLASLT_MATMUL_DESC_TRANSB},
           std::pair{"a_scale_mode", CUBLASLT_MATMUL_DESC_A_SCALE_MODE},
           std::pair{"b_scale_mode", CUBLASLT_MATMUL_DESC_B_SCALE_MODE},
           std::pair{"epilogue", CUBLASLT_MATMUL_DESC_EPILOGUE},
           std::pair{"bias_type", CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE},
           std::pair{"sm_count_target", CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET},
       }) {
    number(name, problem.get<int32_t>(attribute));
  }
  for (const auto& [name, attribute] : {
           std::pair{"has_a_scale", CUBLASLT_MATMUL_DESC_A_SCALE_POINTER},
           std::pair{"has_b_scale", CUBLASLT_MATMUL_DESC_B_SCALE_POINTER},
           std::pair{"has_bias", CUBLASLT_MATMUL_DESC_BIAS_POINTER},
       }) {
    number(name, static_cast<int64_t>(problem.get<const void*>(attribute) != nullptr));
  }
  for (const auto& [name, matrix] : {std::pair{"a", problem.a}, std::pair{"b", problem.b},
                                     std::pair{"c", problem.c}, std::pair{"d", problem.d}}) {
    line << R"(, ")" << name << R"(": [)" << matrix.type << ", " << matrix.rows << ", "
         << matrix.cols << ", " << matrix.ld << "]";
  }
  return line.str() + "}\n";
}

template <class Body>
cublasStatus_t reporting(const Body& body) {
  try {
    body();
    return CUBLAS_STATUS_SUCCESS;
  } catch (const Refusal& refusal) {
    last_refusal = refusal.rule;
    fprintf(stderr, "host cuBLASLt: %s\n", refusal.rule);
    return refusal.status;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* host_last_refusal() { return last_refusal.c_str(); }

// The products since the last call. The text lives until the next.
const char* host_take_products() {
  static std::string taken;
  taken = std::exchange(kept_products, "");
  return taken.c_str();
}

size_t __wrap_cublasLtGetVersion() { return card.cublas_version; }

// A forbidden problem is an error here. The real library may just find nothing, which the backend
// would answer with its fallback, and the tests would never notice.
cublasStatus_t __wrap_cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int requested, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  ++host::counts.heuristics;
  const cublasStatus_t status = reporting([&] {
    require(handle != nullptr && requested > 0, "a handle and room for a result are needed");
    const Problem problem{operation, Matrix(a), Matrix(b), Matrix(c), Matrix(d)};
    problem.check();
    const auto alignment = [&](cublasLtMatmulPreferenceAttributes_t which) {
      return read<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference, which);
    };
    const Algorithm algorithm{problem.signature(),
                              read<uint64_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                                             CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
                              {alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                               alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
                               alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
                               alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)}};
    *found = card.no_algorithm != 0 ? 0 : 1;
    if (*found == 0) return;
    *results = {};
    memcpy(&results->algo, &algorithm, sizeof algorithm);
    results->workspaceSize = algorithm.workspace;
  });
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_INVALID_VALUE : status;
}

cublasStatus_t __wrap_cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                     const float* alpha, const void* a,
                                     cublasLtMatrixLayout_t a_layout, const void* b,
                                     cublasLtMatrixLayout_t b_layout, const float* beta,
                                     const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                                     cublasLtMatrixLayout_t d_layout,
                                     const cublasLtMatmulAlgo_t* algo, void* workspace,
                                     size_t workspace_bytes, cudaStream_t stream) {
  ++host::counts.products;
  return reporting([&] {
    require(handle != nullptr && stream == host::stream(),
            "a handle and the current stream are needed");
    const Problem problem{operation, Matrix(a_layout), Matrix(b_layout), Matrix(c_layout),
                          Matrix(d_layout)};
    problem.check();
    require(*beta == 0 || c != nullptr, "C is needed unless beta is 0",
            CUBLAS_STATUS_INVALID_VALUE);
    require(c != d || c_layout == d_layout || card.cublas_version < 130100,
            "if C is D, they must share one layout object");
    require(aligned(workspace, 256), "the workspace must be aligned to 256 bytes");

    Algorithm algorithm{problem.signature(), 0, {16, 16, 16, 16}};
    if (algo != nullptr) memcpy(&algorithm, algo, sizeof algorithm);
    require(algorithm.signature == problem.signature(),
            "the algorithm was chosen for another problem");
    require(workspace_bytes >= algorithm.workspace,
            "the workspace is smaller than the query was told");
    const void* pointers[] = {a, b, c, d};
    for (int i = 0; i < 4; ++i) {
      require(aligned(pointers[i], 16), "matrices must be aligned to 16 bytes");
      require(aligned(pointers[i], algorithm.alignment[i]),
              "a matrix is less aligned than the query was told");
    }
    if (workspace_bytes > 0) static_cast<char*>(workspace)[workspace_bytes - 1] = 1;
    if (card.keep_products != 0) kept_products += describe(problem, *alpha, *beta, workspace_bytes);
    multiply(problem, *alpha, a, b, *beta, c, d);
  });
}
}
#pragma GCC visibility pop
