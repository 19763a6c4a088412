// Collectives on device memory, through NCCL.
#pragma once

#include <memory>

#include "collectives/backend.h"
#include "collectives/nccl_api.h"
#include "rankherd/actor.h"

namespace rankherd {

absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(Rendezvous& group,
                                                     std::unique_ptr<NcclApi> api);

}  // namespace rankherd
