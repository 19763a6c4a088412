#include "worker/memory/offloaded_weights.h"

#include <utility>

#include "rankherd/progress.h"

namespace rankherd {

OffloadedWeights::OffloadedWeights(Weights weights, HostMemory* host)
    : weights_(std::move(weights)) {
  if (host == nullptr) return;
  on_host_ = host->Zeros(*weights_.layout, weights_.blocks.front().scalar_type());
  WriteBack();
  Offload();
}

OffloadedWeights::Lease OffloadedWeights::Fetch() {
  for (size_t block = 0; on_host_ && leases_ == 0 && block < weights_.blocks.size(); ++block) {
    ReportProgress();
    AllocateStorage(weights_.blocks[block]);
    weights_.blocks[block].copy_(on_host_->blocks[block], /*non_blocking=*/true);
  }
  ++leases_;
  return Lease(*this);
}

void OffloadedWeights::WriteBack() {
  for (size_t block = 0; on_host_ && block < weights_.blocks.size(); ++block) {
    ReportProgress();
    on_host_->blocks[block].copy_(weights_.blocks[block]);
  }
}

void OffloadedWeights::Offload() {
  if (!on_host_) return;
  for (const at::Tensor& block : weights_.blocks) FreeStorage(block);
}

}  // namespace rankherd
