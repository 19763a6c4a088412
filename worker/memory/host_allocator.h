// This file provides the tensor allocator of a CPU worker. The allocator tracks memory use, and
// keeps freed memory for reuse.
#pragma once

#include <cstdint>

namespace rankherd {

// Installs the allocator for the whole process. Calls after the first do nothing.
void UseHostAllocator();

int64_t HostHeldBytes();
// Returns the most bytes that were allocated at once since the last ResetHostPeak().
int64_t HostPeakBytes();
void ResetHostPeak();

}  // namespace rankherd
