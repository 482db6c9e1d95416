// Matrix products through cuBLASLt, which is opened at first use. Unlike cuBLAS's own handle, its
// handle holds no stream or workspace, so threads can share one and a graph can capture its calls.
#include "runtime/runtime.cuh"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <mutex>

namespace fo {
namespace {

#define FO_CUBLAS_FUNCTIONS(X)     \
  X(Create)                        \
  X(GetStatusString)               \
  X(MatmulDescInit_internal)       \
  X(MatmulDescSetAttribute)        \
  X(MatrixLayoutInit_internal)     \
  X(MatmulPreferenceInit_internal) \
  X(MatmulPreferenceSetAttribute)  \
  X(MatmulAlgoGetHeuristic)        \
  X(Matmul)

struct Library {
#define FO_DECLARE(name) decltype(&cublasLt##name) name;
  FO_CUBLAS_FUNCTIONS(FO_DECLARE)
  cublasLtHandle_t handle;
};

// Two versions in one process conflict, so one that is loaded already comes first.
void* open_library(const char* named) {
  if (named) return dlopen(named, RTLD_NOW);
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so"}) {
      if (void* opened = dlopen(name, mode)) return opened;
    }
  }
  return nullptr;
}

bool load_functions(Library* library, fo_error* error) {
  const char* named = getenv("FUSEDOPS_CUBLASLT");
  void* opened = open_library(named && *named ? named : nullptr);
  bool complete = opened != nullptr;
#define FO_LOAD(name)                                                                \
  complete = complete && (library->name = reinterpret_cast<decltype(library->name)>( \
                              dlsym(opened, "cublasLt" #name))) != nullptr;
  FO_CUBLAS_FUNCTIONS(FO_LOAD)
  return complete ||
         fo_fail(error, FO_ERROR_DEVICE,
                 "the linear operators need cuBLAS 12 or 13, which did not load (%.140s): put "
                 "libcublasLt on LD_LIBRARY_PATH, or give its path in FUSEDOPS_CUBLASLT",
                 dlerror());
}

bool check(const Library& lt, cublasStatus_t status, const char* doing, fo_error* error) {
  return status == CUBLAS_STATUS_SUCCESS ||
         fo_fail(error, FO_ERROR_DEVICE, "cuBLAS failed to %s: %s", doing,
                 lt.GetStatusString(status));
}

// For the current context. A failure is not remembered, since memory may be free next time.
const Library* find_library(const Context& context, fo_error* error) {
  static std::mutex opening;
  static std::map<const Context*, Library> libraries;
  const std::lock_guard<std::mutex> lock(opening);
  Library& lt = libraries[&context];
  if (lt.handle) return &lt;
  if (!load_functions(&lt, error)) return nullptr;
  // Whatever the handle allocates is no part of a graph that is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cublasStatus_t status = lt.Create(&lt.handle);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (check(lt, status, "start", error)) return &lt;
  lt.handle = nullptr;
  return nullptr;
}

cudaDataType type_of(fo_dtype dtype) {
  constexpr cudaDataType types[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return types[dtype];
}

uint32_t alignment_of(const void* address, int64_t pitch_bytes = 0) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(address) | pitch_bytes | 256;
  return uint32_t(bits & -bits);
}

// cuBLAS counts by columns, so it is asked for result^T = right^T @ left^T.
class Product {
 public:
  Product(const Library& lt, const fo_product_job& job) : lt_(lt), job_(job) {
    const bool wide = job.left.dtype == FO_F64;
    const bool tf32 = job.tf32 && job.left.dtype == FO_F32;
    note(lt.MatmulDescInit_internal(&operation_, sizeof operation_,
                                    wide   ? CUBLAS_COMPUTE_64F
                                    : tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                           : CUBLAS_COMPUTE_32F,
                                    wide ? CUDA_R_64F : CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA,
        int32_t(fo_has_dense_rows(job.right) ? CUBLAS_OP_N : CUBLAS_OP_T));
    set(CUBLASLT_MATMUL_DESC_TRANSB,
        int32_t(fo_has_dense_rows(job.left) ? CUBLAS_OP_N : CUBLAS_OP_T));
    if (job.bias.data) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t(CUBLASLT_EPILOGUE_BIAS));
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, job.bias.data);
    }
    note(lt.MatmulPreferenceInit_internal(&preference_, sizeof preference_));
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(job.workspace_bytes));
    if (fo_itemsize(job.result.dtype) == 2) {
      // The other ways to split the depth add their parts up in the result's dtype.
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    }
    describe(&a_, job.right, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
    describe(&b_, job.left, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
    for (const auto which :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      describe(&c_, job.result, which);
    }
  }

  bool run(void* stream, fo_error* error) {
    cublasLtMatmulHeuristicResult_t choice = {};
    int found = 0;
    if (!check(lt_, status_, "describe a product", error)) return false;
    note(lt_.MatmulAlgoGetHeuristic(lt_.handle, &operation_, &a_, &b_, &c_, &c_, &preference_, 1,
                                    &choice, &found));
    if (found == 0) note(CUBLAS_STATUS_NOT_SUPPORTED);
    if (!check(lt_, status_, "find a kernel for a product", error)) return false;
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    const auto number = [&](int value) -> const void* {
      if (job_.left.dtype == FO_F64) return &doubles[value];
      return &floats[value];
    };
    note(lt_.Matmul(lt_.handle, &operation_, number(1), job_.right.data, &a_, job_.left.data, &b_,
                    number(job_.accumulates), job_.result.data, &c_, job_.result.data, &c_,
                    &choice.algo, job_.workspace, job_.workspace_bytes,
                    static_cast<cudaStream_t>(stream)));
    return check(lt_, status_, "run a product", error);
  }

 private:
  void note(cublasStatus_t status) {
    if (status_ == CUBLAS_STATUS_SUCCESS) status_ = status;
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    note(lt_.MatmulDescSetAttribute(&operation_, attribute, &value, sizeof value));
  }

  template <class T>
  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    note(lt_.MatmulPreferenceSetAttribute(&preference_, attribute, &value, sizeof value));
  }

  void describe(cublasLtMatrixLayout_t layout, const fo_matrix& matrix,
                cublasLtMatmulPreferenceAttributes_t alignment) {
    const fo_matrix m = fo_has_dense_rows(matrix) ? matrix : fo_transposed(matrix);
    note(lt_.MatrixLayoutInit_internal(layout, sizeof *layout, type_of(m.dtype), m.columns, m.rows,
                                       fo_pitch(m)));
    prefer(alignment, alignment_of(m.data, fo_pitch(m) * fo_itemsize(m.dtype)));
  }

  const Library& lt_;
  const fo_product_job& job_;
  cublasStatus_t status_ = CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulDescOpaque_t operation_;
  cublasLtMatmulPreferenceOpaque_t preference_;
  cublasLtMatrixLayoutOpaque_t a_, b_, c_;
};

}  // namespace
}  // namespace fo

bool fo_cuda_product(const fo_product_job* job, const fo_launch* where, fo_error* error) {
  const fo::DeviceScope scope(where->device);
  const fo::Library* lt = scope.entered(error) ? fo::find_library(scope.context(), error) : nullptr;
  return lt && fo::Product(*lt, *job).run(where->stream, error);
}
#else
bool fo_cuda_product(const fo_product_job*, const fo_launch*, fo_error* error) {
  return fo_fail(error, FO_ERROR_DEVICE,
                 "the linear operators need cuBLAS, but fusedops was built without cublasLt.h: "
                 "install cuBLAS's headers beside nvcc, then rebuild");
}
#endif
