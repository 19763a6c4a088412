// This file tells the controller that an agent has exited. A closed connection does not prove that,
// because the agent may reconnect.

#pragma once

#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Sends the controller the Leave RPC, with a deadline of one second. If the RPC fails, the
// controller finds the node lost after `timeouts.node`.
void SendFarewell(const wire::Farewell& farewell);

}  // namespace rankherd
