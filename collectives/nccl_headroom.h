// NcclHeadroom keeps LibTorch's caching allocator from starving NCCL of device memory.
//
// NCCL allocates when a communicator is created, and again at the first use of each algorithm and
// each peer. That may be hours into a job, such as at its first export, when the allocator's cache
// has grown to fill the GPU.
#pragma once

#include <set>
#include <utility>

#include "collectives/backend.h"

namespace rankherd {

// Each communicator has one NcclHeadroom. The constructor and Prepare() may wait for the device.
class NcclHeadroom {
 public:
  // Limits the allocator's share of the GPU, and frees cached memory if a new communicator needs
  // it.
  explicit NcclHeadroom(at::Device device);

  // Frees cached memory if the GPU is nearly full and `collective` may make NCCL allocate.
  void Prepare(const Collective& collective);

 private:
  void ReleaseCacheIfTight() const;

  const at::Device device_;
  // The kinds of operation that have run. A send or receive is keyed by its peer. Any other
  // operation is keyed by the log2 of its size, because NCCL chooses an algorithm by size.
  std::set<std::pair<Operation, int>> used_;
};

}  // namespace rankherd
