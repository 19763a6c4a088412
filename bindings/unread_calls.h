// This file looks after the calls of a Python driver whose results nobody reads. It frees their
// shared memory, shows their errors, and lets them finish before the job ends.
#pragma once

#include <vector>

#include "bindings/futures.h"

namespace rankherd {

// Returns the future of a call that was sent with these requests.
BoundFuture WatchCall(std::shared_ptr<internal::Replies> replies,
                      std::vector<internal::Payload> requests);

// Waits for every watched call that has not been cancelled. Call it without the GIL.
void AwaitWatchedCalls();

}  // namespace rankherd
