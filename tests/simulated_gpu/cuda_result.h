// How the simulated calls of the CUDA runtime return.
#pragma once

#include <cuda_runtime_api.h>

namespace rankherd::simulated_gpu {

// Returns `error`, or else the error of a broken context, and keeps it for cudaGetLastError().
cudaError_t Result(cudaError_t error = cudaSuccess);

template <class Out, class Value>
cudaError_t Answer(Out* out, const Value& value) {
  *out = static_cast<Out>(value);
  return cudaSuccess;
}

}  // namespace rankherd::simulated_gpu
