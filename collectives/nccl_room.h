// Keeps LibTorch's caching allocator from starving NCCL of device memory.
//
// NCCL allocates when a communicator is made, and again at the first use of each algorithm and each
// peer. That may be hours into a job, such as at its first export, when the cache has grown to fill
// the GPU.
#pragma once

#include <set>
#include <utility>

#include "collectives/backend.h"

namespace rankherd {

// There is one for each communicator. Both calls may wait for the device.
class NcclRoom {
 public:
  // Limits the allocator's share of the GPU, and makes room for a new communicator.
  explicit NcclRoom(at::Device device);

  // Makes room if NCCL has yet to set up something that `collective` needs.
  void Prepare(const Collective& collective);

 private:
  void ReleaseCacheIfTight() const;

  const at::Device device_;
  // Each operation that has been used, with its peer if it has one. Otherwise it has the logarithm
  // of its size, since NCCL chooses an algorithm by that.
  std::set<std::pair<Operation, int>> used_;
};

}  // namespace rankherd
