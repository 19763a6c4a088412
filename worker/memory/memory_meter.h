// Measures the memory of a worker's tensors, on the CPU as CUDA's allocator does.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/model.pb.h"

namespace rankherd {

// A worker has one peak, so a new meter ends the one before.
class MemoryMeter {
 public:
  explicit MemoryMeter(at::Device device);

  // The peak is that since this meter was made.
  wire::MemoryUse Read() const;

 private:
  const at::Device device_;
};

}  // namespace rankherd
