// What this node can tell of the network: which peers answer, and the state of its adapters.
#pragma once

#include <string>
#include <vector>

#include "common/file.h"
#include "common/rpc/address.h"
#include "rankherd/wire/vitals.pb.h"

namespace rankherd {

// Opens a TCP connection to each peer at once, and returns those that did not take it in time. The
// kernel accepts for a process that is stopped or hung, so this tests the network alone.
std::vector<wire::Findings::Unreachable> FindUnreachable(
    const google::protobuf::RepeatedPtrField<wire::Examine::Peer>& peers);

// A socket on a free port, which never accepts.
struct Listener {
  Descriptor socket;
  Address address;
};
absl::StatusOr<Listener> Listen(const std::string& host);

// The interface that has the address `host`, and every InfiniBand or RoCE port.
std::vector<std::string> DescribeAdapters(const std::string& host);

}  // namespace rankherd
