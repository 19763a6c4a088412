// This file probes the network from this node: it finds which peers accept connections, and reads
// the state of the node's network adapters.
#pragma once

#include <string>
#include <vector>

#include "common/file.h"
#include "common/rpc/address.h"
#include "rankherd/wire/vitals.pb.h"

namespace rankherd {

// Opens TCP connections to all peers in parallel, and returns the peers whose connection failed or
// timed out. The kernel accepts connections even for a stopped or hung process, so a failure says
// nothing about whether the peer is making progress.
std::vector<wire::Findings::Unreachable> FindUnreachable(
    const google::protobuf::RepeatedPtrField<wire::Examine::Peer>& peers);

// A socket that listens on a free port, as a target for probes. Nothing calls accept() on it.
struct Listener {
  Descriptor socket;
  Address address;
};
absl::StatusOr<Listener> Listen(const std::string& host);

// Returns a line of status for the interface that has the address `host`, followed by a line for
// each InfiniBand or RoCE port.
std::vector<std::string> DescribeAdapters(const std::string& host);

}  // namespace rankherd
