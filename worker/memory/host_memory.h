// This file allocates host buffers for state that is copied off a device: offloaded weights, and
// the staging buffers of snapshots.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "rankherd/wire/model.pb.h"
#include "worker/memory/weights.h"

namespace rankherd {

// A PagePinner pins (page-locks) host memory, so that a GPU can copy to and from it at full speed.
// Tests substitute a fake.
class PagePinner {
 public:
  // Returns the pinner for `device`, or null for the CPU.
  static std::shared_ptr<PagePinner> For(at::Device device);

  virtual ~PagePinner() = default;
  virtual absl::Status Pin(void* pages, size_t bytes) = 0;
  virtual void Unpin(void* pages) = 0;
};

// HostMemory allocates long-lived buffers at their exact size, one for each block of the model. It
// pins them until the budget runs out or pinning first fails. Later buffers are pageable, which is
// slower but still correct.
class HostMemory {
 public:
  HostMemory(std::shared_ptr<PagePinner> pinner, const wire::HostUse& use);

  // Returns this object if offload is enabled, and null otherwise.
  HostMemory* ForOffload() { return offload_ ? this : nullptr; }

  // These return zeroed buffers, which do not count as device memory even if the device is the CPU.
  // Pass false for `pin` if no step copies the buffer to or from a GPU, so as to save the budget.
  Weights Zeros(const WeightLayout& layout, at::ScalarType type, bool pin = true);
  at::Tensor Zeros(int64_t elements, at::ScalarType type, bool pin = true);

  // Returns the reason why some buffers could not be pinned, or OK. The reason is also logged once.
  const absl::Status& shortfall() const { return shortfall_; }

 private:
  const std::shared_ptr<PagePinner> pinner_;
  const bool offload_;
  int64_t budget_bytes_;
  absl::Status shortfall_;
};

}  // namespace rankherd
