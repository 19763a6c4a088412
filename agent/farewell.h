// Tells the controller that an agent is gone, which a closed connection does not prove.

#pragma once

#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Gives up after a second. The controller then misses the node after `timeouts.node`.
void BidFarewell(const wire::Farewell& farewell);

}  // namespace rankherd
