// The allocator of a CPU worker's tensors, which counts them and keeps their memory for the next.
#pragma once

#include <cstdint>

namespace rankherd {

// For the whole process, from the first call on.
void UseHostAllocator();

int64_t HostHeldBytes();
// The most that was held since the last reset.
int64_t HostPeakBytes();
void ResetHostPeak();

}  // namespace rankherd
