// cuBLAS, whose products count as kernel launches. Its descriptors need no device, so the real
// library makes those.
//
// A function here declares its parameters only as far as the last one that it reads, which the
// calling convention of x86-64 allows. That is why this file does not include cuBLAS's headers.
#include <cuda_runtime_api.h>

#include "tests/simulated_gpu/launches.h"
#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

constexpr int kTf32MathMode = 3;

struct BlasHandle {
  cudaStream_t stream = nullptr;
  int math_mode = 0;
  int pointer_mode = 0;
};

int Product(const BlasHandle* handle) {
  if ((handle->math_mode & 0xf) == kTf32MathMode) Count(&Counts::tf32_products);
  DropLaunch("of cuBLAS", handle->stream);
  return 0;
}

template <class Value>
int Assign(Value& to, Value value) {
  to = value;
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(BlasHandle** handle) {
  UseContext("cublasCreate");
  ForbidDuringCapture("cublasCreate");
  return Assign(*handle, new BlasHandle);
}

int cublasDestroy_v2(BlasHandle* handle) {
  delete handle;
  return 0;
}

int cublasSetWorkspace_v2() { return 0; }
int cublasSetStream_v2(BlasHandle* handle, cudaStream_t to) { return Assign(handle->stream, to); }
int cublasSetMathMode(BlasHandle* handle, int mode) { return Assign(handle->math_mode, mode); }
int cublasGetMathMode(BlasHandle* handle, int* mode) { return Assign(*mode, handle->math_mode); }
int cublasSetPointerMode_v2(BlasHandle* handle, int mode) {
  return Assign(handle->pointer_mode, mode);
}
int cublasGetPointerMode_v2(BlasHandle* handle, int* mode) {
  return Assign(*mode, handle->pointer_mode);
}

int cublasGemmEx(BlasHandle* handle) { return Product(handle); }
int cublasGemmStridedBatchedEx(BlasHandle* handle) { return Product(handle); }
int cublasSgemm_v2(BlasHandle* handle) { return Product(handle); }
int cublasSgemmStridedBatched(BlasHandle* handle) { return Product(handle); }
int cublasSgemv_v2(BlasHandle* handle) { return Product(handle); }
int cublasSdot_v2(BlasHandle* handle) { return Product(handle); }
int cublasDgemm_v2(BlasHandle* handle) { return Product(handle); }
int cublasDgemmStridedBatched(BlasHandle* handle) { return Product(handle); }
int cublasDgemv_v2(BlasHandle* handle) { return Product(handle); }
int cublasDdot_v2(BlasHandle* handle) { return Product(handle); }

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*operation*/, void* /*a*/, void* /*b*/,
                                   void* /*c*/, void* /*d*/, void* /*preference*/, int /*wanted*/,
                                   void* /*algorithms*/, int* found) {
  return Assign(*found, 1);
}

int cublasLtMatmul(void* /*handle*/, void* /*operation*/, void* /*alpha*/, void* /*a*/,
                   void* /*a_layout*/, void* /*b*/, void* /*b_layout*/, void* /*beta*/, void* /*c*/,
                   void* /*c_layout*/, void* /*d*/, void* /*d_layout*/, void* /*algorithm*/,
                   void* /*workspace*/, size_t /*workspace_bytes*/, cudaStream_t stream) {
  DropLaunch("of cuBLASLt", stream);
  return 0;
}
}

}  // namespace rankherd::simulated_gpu
