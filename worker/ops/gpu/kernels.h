// This file lists rankherd's own GPU kernels, and declares how they are launched.
#pragma once

#include <variant>

#include "worker/ops/gpu/attention_kernels.h"
#include "worker/ops/gpu/delta_kernel.h"
#include "worker/ops/gpu/head_kernels.h"
#include "worker/ops/gpu/pointwise_kernels.h"
#include "worker/ops/gpu/sampling_kernel.h"
#include "worker/ops/gpu/softmax_kernels.h"

namespace rankherd::gpu {

using Kernel = std::variant<AddAndNorm, NormBackward, ColumnSums, GluForward, GluBackward,
                            HeadsForward, HeadsBackward, MoveRows, MergePass, MergePages,
                            SoftmaxForward, SoftmaxBackward, Sample, DeltaStep>;

struct Grid {
  int blocks;
  // This is a multiple of kWarp, and at most kMaxThreads.
  int threads;
};

// Enqueues `kernel` on a cudaStream_t, and returns a cudaError_t. Only the CUDA build defines this.
int EnqueueOnStream(const Kernel& kernel, Grid grid, void* stream);

}  // namespace rankherd::gpu
