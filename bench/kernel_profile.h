// Finds out which kernels a piece of work spends its time in.
#pragma once

#include "absl/functional/function_ref.h"
#include "collectives/torch.h"
#include "nlohmann/json.hpp"

namespace rankherd {

// Runs `work` under LibTorch's profiler. The result has `kernels`, each with its `name`, `calls`
// and `seconds`. Where the profiler sees no GPU, `on_device` is false, and they are ATen's
// operators on the host, whose times include those of the operators that they call.
nlohmann::json ProfileKernels(at::Device device, absl::FunctionRef<void()> work);

}  // namespace rankherd
