// Checks and times each of rankherd's own GPU kernels beside ATen.
#pragma once

namespace rankherd {

// Prints a line for each kernel, and returns an exit status. Unless `tiny` is set, the sizes are
// those of Qwen2.5-7B, with 8,192 tokens for training and 128 rows for decoding.
int CheckAndTimeKernels(bool tiny);

}  // namespace rankherd
