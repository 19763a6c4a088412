// Collectives on host memory, through UCC.
#pragma once

#include <memory>

#include "collectives/backend.h"
#include "rankherd/actor.h"

namespace rankherd {

// All of a process's UCC groups share a context, and are for one thread at a time.
absl::StatusOr<std::unique_ptr<Backend>> ConnectUcc(Rendezvous& group);

// Cheaper in a large group, as it does not connect every pair of ranks.
absl::StatusOr<std::unique_ptr<Backend>> ConnectUccForGuards(Rendezvous& group);

// Once no back end is left. Drops the connections to peers that may be gone, and frees the buffers
// of collectives that were abandoned. The next group starts afresh.
void CloseUcc();

}  // namespace rankherd
