// This file implements collectives on host memory with UCC.
#pragma once

#include <memory>

#include "collectives/backend.h"
#include "rankherd/actor.h"

namespace rankherd {

// Connects a back end for `group`. All UCC back ends of a process share one context, so only one
// thread at a time may use them.
absl::StatusOr<std::unique_ptr<Backend>> ConnectUcc(Rendezvous& group);

// Connects a back end for guards. This is cheaper than ConnectUcc() in a large group, because it
// does not connect every pair of ranks in advance.
absl::StatusOr<std::unique_ptr<Backend>> ConnectUccForGuards(Rendezvous& group);

// Destroys UCC's context, which drops the connections to peers that may be dead, and frees the
// buffers of abandoned collectives. Call it only when no back end is left. The next group creates a
// new context.
void CloseUcc();

}  // namespace rankherd
