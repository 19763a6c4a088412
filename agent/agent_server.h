// AgentServer serves an agent's snapshots and bootstrap data over gRPC. It listens where the
// agent's workers do, with the same token and the same TLS identity.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent/gather_cache.h"
#include "agent/node.h"
#include "agent/snapshot_store.h"

namespace rankherd {

class AgentServer {
 public:
  AgentServer(const Node& node, SnapshotStore& snapshots, GatherCache& gathers);
  ~AgentServer();

  // Starts to listen on `host` unless it already does, and returns the address. All calls must come
  // from one thread.
  absl::StatusOr<std::string> ListenOn(const std::string& host);

 private:
  class Listener;

  const Node& node_;
  SnapshotStore& snapshots_;
  GatherCache& gathers_;
  std::map<std::string, std::unique_ptr<Listener>> listeners_;
};

}  // namespace rankherd
