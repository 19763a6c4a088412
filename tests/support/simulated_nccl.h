// An NCCL table that works on host memory, between processes, by passing files.
//
// It keeps the parts of NCCL's contract that a caller can get wrong: calls finish later than they
// return, nothing may be called until Ready(), and data moves only as the stream gets to it.
#pragma once

#include <memory>

#include "collectives/nccl_api.h"

namespace rankherd {

// What Ready() reports once `*failure` is not OK, like a communicator's asynchronous error.
std::unique_ptr<NcclApi> NewSimulatedNccl(const absl::Status* failure = nullptr);

}  // namespace rankherd
