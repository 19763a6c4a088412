// CudaEvent wraps a CUDA event. Only the CUDA build has this file.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <memory>

#include "collectives/backend.h"

namespace rankherd {

// Event handles return to a pool and are never destroyed. cudaEventDestroy can block behind a stuck
// kernel, and events are released by threads that hold locks.
class CudaEvent final : public StreamEvent {
 public:
  static absl::StatusOr<std::unique_ptr<CudaEvent>> RecordOn(c10::cuda::CUDAStream stream);

  CudaEvent(const CudaEvent&) = delete;
  ~CudaEvent() override;

  absl::StatusOr<bool> Reached() override;
  absl::Status Await() override;

  // Makes the later work of `stream` wait for this event. The host does not wait.
  absl::Status Hold(c10::cuda::CUDAStream stream) const;

 private:
  CudaEvent(at::Device device, cudaEvent_t handle) : device_(device), handle_(handle) {}

  const at::Device device_;
  cudaEvent_t handle_;
};

}  // namespace rankherd
