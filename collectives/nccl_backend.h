// This file implements collectives on GPU memory with NCCL. Only the CUDA build has it.
#pragma once

#include <memory>

#include "collectives/backend.h"
#include "rankherd/actor.h"

namespace rankherd {

absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(Rendezvous& group, at::Device device,
                                                     bool for_graphs);

}  // namespace rankherd
