// An NcclGraphLink is the NCCL communicator whose collectives are captured in CUDA graphs.
//
// A non-blocking communicator launches its kernels from a thread of its own, so graphs get a
// blocking one. Its calls cannot be interrupted, and freeing it waits until its graphs have been
// destroyed. So connecting and freeing run on detached threads, and a worker that is stuck in a
// collective's launch is replaced like any other that does not return from a reset.
#pragma once

#include <future>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "collectives/nccl_api.h"

namespace rankherd {

class NcclGraphLink : public std::enable_shared_from_this<NcclGraphLink> {
 public:
  explicit NcclGraphLink(c10::cuda::CUDAStream stream) : api_(std::make_unique<NcclApi>(stream)) {}

  std::future<absl::Status> Connect(int size, std::string id, int rank);

  // Calls `enqueue` with the communicator, which is set to the current stream.
  absl::Status Capture(absl::FunctionRef<absl::Status(NcclApi&)> enqueue);
  // Returns the communicator's asynchronous error, if it has one. It never blocks.
  absl::Status Failure();

  // Both free the communicator, as NcclApi describes. An abort also ends the graphs' kernels.
  std::future<absl::Status> Destroy() { return Free(&NcclApi::Destroy); }
  void Abort() { Free(&NcclApi::Abort); }

 private:
  std::future<absl::Status> Free(void (NcclApi::*how)());

  absl::Mutex mutex_;
  std::unique_ptr<NcclApi> api_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
