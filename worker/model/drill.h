// The drills that need tensors.
#pragma once

#include "collectives/nccl_api.h"
#include "common/drill.h"
#include "common/exception.h"

namespace rankherd {

// Runs out of the device's memory, where RunDrills() would of the host's.
inline void RunDrillsOn(at::Device device, const Drills& drills, int rank) {
  if (BeginDrill(drills, rank, wire::Drill::OOM)) {
    at::empty({kDrillAllocationBytes}, at::TensorOptions(device).dtype(at::kByte));
  }
  if (BeginDrill(drills, rank, wire::Drill::DEVICE_ERROR)) {
    throw StatusError(
        DeviceFailure(device, "cudaLaunchKernel", /*code=*/719, "this failure was injected"));
  }
  RunDrills(drills, rank);
}

// What this rank passes to the last collective of a call: `tensor`, or in a drill a part of it or,
// to skip that collective, an undefined tensor.
inline at::Tensor LastOperand(const at::Tensor& tensor, const Drills& drills, int rank) {
  if (BeginDrill(drills, rank, wire::Drill::SKIP_COLLECTIVE)) return {};
  return BeginDrill(drills, rank, wire::Drill::WRONG_SHAPE)
             ? tensor.narrow(0, 0, tensor.size(0) / 2)
             : tensor;
}

}  // namespace rankherd
