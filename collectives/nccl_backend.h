// Collectives on device memory, through NCCL. Only the CUDA flavour has this.
#pragma once

#include <memory>

#include "collectives/backend.h"
#include "rankherd/actor.h"

namespace rankherd {

absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(Rendezvous& group, at::Device device);

}  // namespace rankherd
