#include "collectives/nccl_graph_link.h"

#include "absl/cleanup/cleanup.h"
#include "common/detached.h"

namespace rankherd {

std::future<absl::Status> NcclGraphLink::Connect(int size, std::string id, int rank) {
  return RunDetached([self = shared_from_this(), size, id = std::move(id), rank] {
    const absl::MutexLock lock(self->mutex_);
    if (self->api_ == nullptr) return CommunicatorAborted();
    return self->api_->CommInitRank(size, id, rank, /*blocking=*/true);
  });
}

absl::Status NcclGraphLink::Capture(absl::FunctionRef<absl::Status(NcclApi&)> enqueue) {
  const absl::MutexLock lock(mutex_);
  if (api_ == nullptr) return CommunicatorAborted();
  api_->set_stream(c10::cuda::getCurrentCUDAStream());
  return enqueue(*api_);
}

absl::Status NcclGraphLink::Failure() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  if (!mutex_.try_lock()) return absl::OkStatus();
  const absl::Cleanup unlock = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.unlock(); };
  return api_ == nullptr ? CommunicatorAborted() : api_->Ready().status();
}

std::future<absl::Status> NcclGraphLink::Free(void (NcclApi::*how)()) {
  return RunDetached([self = shared_from_this(), how] {
    absl::ReleasableMutexLock lock(self->mutex_);
    const std::unique_ptr<NcclApi> api = std::move(self->api_);
    lock.Release();
    if (api != nullptr) (*api.*how)();
    return absl::OkStatus();
  });
}

}  // namespace rankherd
