// This file ends the waits of libraries that would otherwise retransmit to a vanished host for the
// quarter of an hour that TCP allows.
#pragma once

namespace rankherd {

// Resets each TCP connection of this process whose latest segment has gone unacknowledged past
// its retransmission timeout, or whose probes of a full receive window get no answer. The
// connection's owner then gets an error, and still has to close it.
void ResetStalledConnections();

}  // namespace rankherd
