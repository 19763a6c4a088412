// MemoryMeter measures the memory of a worker's tensors. It reports the same figures on the CPU as
// CUDA's caching allocator does on a GPU.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/model.pb.h"

namespace rankherd {

// A process has only one peak counter, so creating a meter invalidates the previous meter.
class MemoryMeter {
 public:
  explicit MemoryMeter(at::Device device);

  // Returns the bytes in use, and their peak since this meter was created.
  wire::MemoryUse Read() const;

 private:
  const at::Device device_;
};

}  // namespace rankherd
