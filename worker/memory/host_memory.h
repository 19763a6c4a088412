// Host buffers for state that leaves a device: offloaded weights, and snapshots for checkpoints.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "rankherd/wire/model.pb.h"
#include "worker/memory/weights.h"

namespace rankherd {

// Locks pages in place, so that a GPU can copy to and from them at full speed. Tests replace it.
class PagePinner {
 public:
  // Null for the CPU.
  static std::shared_ptr<PagePinner> For(at::Device device);

  virtual ~PagePinner() = default;
  virtual absl::Status Pin(void* pages, size_t bytes) = 0;
  virtual void Unpin(void* pages) = 0;
};

// Buffers are allocated once, a block at a time, at their exact size. Past the budget, or from the
// first refusal on, they are pageable, which is only slower.
class HostMemory {
 public:
  HostMemory(std::shared_ptr<PagePinner> pinner, const wire::HostUse& use);

  // Null unless state is to leave the device between phases.
  HostMemory* ForOffload() { return offload_ ? this : nullptr; }

  // They do not count as memory of the device, even if that is the CPU.
  // What no step copies to or from a GPU should not `pin`, and so leave the budget to the rest.
  Weights Zeros(const WeightLayout& layout, at::ScalarType type, bool pin = true);
  at::Tensor Zeros(int64_t elements, at::ScalarType type, bool pin = true);

  // Why some are pageable, if any are. It has been logged once.
  const absl::Status& shortfall() const { return shortfall_; }

 private:
  const std::shared_ptr<PagePinner> pinner_;
  const bool offload_;
  int64_t budget_bytes_;
  absl::Status shortfall_;
};

}  // namespace rankherd
