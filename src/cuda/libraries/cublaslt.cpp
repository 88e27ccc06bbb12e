#include <mutex>

#include "base/error.h"
#include "cuda/libraries/cublaslt_api.h"
#include "cuda/libraries/library.h"
#include "cuda/libraries/matrices.h"

namespace quench::cuda {
namespace {

constexpr size_t useful_workspace = size_t{32} << 20U;
constexpr size_t bias_alignment = 16;

struct Api {
  SharedLibrary library;
  QUENCH_FUNCTION(cublasLtGetStatusName);
  QUENCH_FUNCTION(cublasLtCreate);
  QUENCH_FUNCTION(cublasLtDestroy);
  QUENCH_FUNCTION(cublasLtMatmulDescCreate);
  QUENCH_FUNCTION(cublasLtMatmulDescDestroy);
  QUENCH_FUNCTION(cublasLtMatmulDescSetAttribute);
  QUENCH_FUNCTION(cublasLtMatrixLayoutCreate);
  QUENCH_FUNCTION(cublasLtMatrixLayoutDestroy);
  QUENCH_FUNCTION(cublasLtMatrixLayoutSetAttribute);
  QUENCH_FUNCTION(cublasLtMatmulPreferenceCreate);
  QUENCH_FUNCTION(cublasLtMatmulPreferenceDestroy);
  QUENCH_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  QUENCH_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  QUENCH_FUNCTION(cublasLtMatmulAlgoConfigGetAttribute);
  QUENCH_FUNCTION(cublasLtMatmul);
};

SharedLibrary find_library() {
  const auto library = SharedLibrary::open(toolkit_sonames("libcublasLt"));
  if (!library) fail("cuBLASLt was not found");
  return *library;
}

cudaDataType_t data_type(DType dtype) {
  return dtype == DType::f16 ? CUDA_R_16F : dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

/// cuBLASLt's matrices are column-major, so it computes the transposed result, b times a. Its A is
/// our b and its B our a.
struct Descriptors {
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> b, a, residual, result;
};

class CublasLt final : public Library {
 public:
  explicit CublasLt(const Context& context) : context_(context), api_{find_library()} {}

  std::vector<LibraryCall> plan(const LibraryProblem& problem,
                                const Selection& selection) const override {
    const Epilogue& epilogue = problem.epilogue;
    const auto matrices = as_matrices(problem.first, problem.second, epilogue);
    if (!matrices || matrices->batch > INT32_MAX || !can_fuse(epilogue)) return {};
    std::vector<LibraryCall> calls;
    for (const auto& found : suggestions(problem, *matrices, selection)) {
      const std::string name = name_of(found.algo);
      if (found.state != CUBLAS_STATUS_SUCCESS || !selection.includes(name)) continue;
      calls.push_back({name, found.workspaceSize, [=, this](const Addresses& at, CUstream stream) {
                         enqueue(problem, *matrices, found, at, stream);
                       }});
    }
    return calls;
  }

 private:
  static bool can_fuse(const Epilogue& epilogue) {
    const DType dtype = epilogue.result.dtype;
    const auto& bias = epilogue.bias;
    return (!bias || (bias->dtype == dtype && alignment_of(*bias) >= bias_alignment)) &&
           (!epilogue.residual || epilogue.residual->dtype == dtype);
  }

  /// From its settings. The struct's own bytes are opaque, and need not be the same in each query.
  std::string name_of(const cublasLtMatmulAlgo_t& algorithm) const {
    std::string name = "cublaslt ";
    for (const auto& [setting, bytes] : {std::pair(CUBLASLT_ALGO_CONFIG_ID, 4),
                                         {CUBLASLT_ALGO_CONFIG_TILE_ID, 4},
                                         {CUBLASLT_ALGO_CONFIG_STAGES_ID, 4},
                                         {CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4},
                                         {CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4},
                                         {CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4},
                                         {CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4},
                                         {CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2},
                                         {CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2}}) {
      uint32_t value = 0;
      size_t written = 0;
      check(
          api_.cublasLtMatmulAlgoConfigGetAttribute(&algorithm, setting, &value, bytes, &written));
      name += fmt::format("{}.", value);
    }
    name.pop_back();
    return name;
  }

  void check(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS) {
      fail("cuBLASLt failed: {}", api_.cublasLtGetStatusName(status));
    }
  }

  cublasLtHandle_t handle() const {
    const std::scoped_lock lock(mutex_);
    if (!handle_) {
      cublasLtHandle_t handle = nullptr;
      check(api_.cublasLtCreate(&handle));
      handle_ = own(context_, handle, api_.cublasLtDestroy);
    }
    return handle_.get();
  }

  template <typename T>
  void set(cublasLtMatmulDesc_t to, cublasLtMatmulDescAttributes_t key, T value) const {
    const auto* bytes = static_cast<const void*>(&value);
    check(api_.cublasLtMatmulDescSetAttribute(to, key, bytes, sizeof value));
  }
  template <typename T>
  void set(cublasLtMatrixLayout_t to, cublasLtMatrixLayoutAttribute_t key, T value) const {
    check(api_.cublasLtMatrixLayoutSetAttribute(to, key, &value, sizeof value));
  }
  template <typename T>
  void set(cublasLtMatmulPreference_t to, cublasLtMatmulPreferenceAttributes_t key, T value) const {
    check(api_.cublasLtMatmulPreferenceSetAttribute(to, key, &value, sizeof value));
  }

  Descriptors describe(const LibraryProblem& problem, const Matrices& matrices) const {
    const auto plan = [&](const MatrixLayout& matrix, DType dtype, int64_t first, int64_t second) {
      if (matrix.transposed) std::swap(first, second);
      cublasLtMatrixLayout_t result = nullptr;
      check(api_.cublasLtMatrixLayoutCreate(&result, data_type(dtype), second, first,
                                            matrix.line_stride));
      Owned<cublasLtMatrixLayout_t> owner(result, api_.cublasLtMatrixLayoutDestroy);
      set(result, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(matrices.batch));
      set(result, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
      return owner;
    };
    const Epilogue& epilogue = problem.epilogue;
    Descriptors descriptors = {
        .b = plan(matrices.b, problem.second.dtype, matrices.n, matrices.k),
        .a = plan(matrices.a, problem.first.dtype, matrices.m, matrices.k),
        .residual = plan(matrices.residual, epilogue.result.dtype, matrices.m, matrices.n),
        .result = plan(matrices.result, epilogue.result.dtype, matrices.m, matrices.n)};
    cublasLtMatmulDesc_t operation = nullptr;
    check(api_.cublasLtMatmulDescCreate(
        &operation, problem.math == Math::tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
        CUDA_R_32F));
    descriptors.operation.reset(operation, api_.cublasLtMatmulDescDestroy);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSA, matrices.b.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSB, matrices.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
        epilogue.bias ? (epilogue.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS)
                      : (epilogue.relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT));
    return descriptors;
  }

  std::vector<cublasLtMatmulHeuristicResult_t> suggestions(const LibraryProblem& problem,
                                                           const Matrices& matrices,
                                                           const Selection& selection) const {
    const Descriptors descriptors = describe(problem, matrices);
    const Epilogue& epilogue = problem.epilogue;
    cublasLtMatmulPreference_t preference = nullptr;
    check(api_.cublasLtMatmulPreferenceCreate(&preference));
    const Owned<cublasLtMatmulPreference_t> owner(preference, api_.cublasLtMatmulPreferenceDestroy);
    set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
        std::min(selection.workspace_limit, useful_workspace));
    // The other ways to join a split sum round its parts to the result's type.
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    const auto declare_alignment = [&](cublasLtMatmulPreferenceAttributes_t key, const View& view) {
      set(preference, key, static_cast<uint32_t>(alignment_of(view)));
    };
    declare_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.second);
    declare_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.first);
    declare_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                      epilogue.residual.value_or(epilogue.result));
    declare_alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, epilogue.result);

    std::vector<cublasLtMatmulHeuristicResult_t> found(2 * (selection.effort + 1));
    int count = 0;
    const cublasStatus_t status = api_.cublasLtMatmulAlgoGetHeuristic(
        handle(), descriptors.operation.get(), descriptors.b.get(), descriptors.a.get(),
        descriptors.residual.get(), descriptors.result.get(), preference,
        static_cast<int>(found.size()), found.data(), &count);
    found.resize(status == CUBLAS_STATUS_SUCCESS ? count : 0);
    return found;
  }

  void enqueue(const LibraryProblem& problem, const Matrices& matrices,
               const cublasLtMatmulHeuristicResult_t& algorithm, const Addresses& at,
               CUstream stream) const {
    const Descriptors descriptors = describe(problem, matrices);
    const Epilogue& epilogue = problem.epilogue;
    if (epilogue.bias) {
      set(descriptors.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          pointer_to(*epilogue.bias, at));
    }
    const float alpha = 1;
    const float beta = epilogue.residual ? 1 : 0;
    check(api_.cublasLtMatmul(
        handle(), descriptors.operation.get(), &alpha, pointer_to(problem.second, at),
        descriptors.b.get(), pointer_to(problem.first, at), descriptors.a.get(), &beta,
        pointer_to(epilogue.residual.value_or(epilogue.result), at), descriptors.residual.get(),
        pointer_to(epilogue.result, at), descriptors.result.get(), &algorithm.algo,
        pointer_at(at.scratch), algorithm.workspaceSize, stream));
  }

  const Context& context_;
  Api api_;
  mutable std::mutex mutex_;
  mutable Owned<cublasLtHandle_t> handle_;
};

}  // namespace

std::unique_ptr<Library> open_cublaslt(const Context& context) {
  return std::make_unique<CublasLt>(context);
}

}  // namespace quench::cuda
