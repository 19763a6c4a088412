// This file decides whether a job takes snapshots, and which node keeps each rank's second copy.
#pragma once

#include "training/recovery/snapshot_catalog.h"
#include "training/roles/model_actors.h"

namespace rankherd {

struct SnapshotPlan {
  // Returns the index in `catalog.where` of the agent that runs a rank of `gang`.
  int AgentOf(const std::string& gang, int rank) const {
    return catalog.where.gangs().at(gang).agents(rank);
  }
  // Returns the agent that keeps the second copy of the shards of `agent`. It is that of the next
  // node, so in a job of one node it is `agent` itself.
  int BuddyOf(int agent) const { return (agent + 1) % catalog.where.current_nodes(); }

  SnapshotCatalog catalog;
  // The numbers of the snapshots that the job could go back to.
  std::vector<int64_t> kept;
};

// Returns why the snapshots would not fit into the memory of some node, or an empty string if they
// fit. The job's workers must have loaded their models.
std::string LackOfRoom(const SnapshotPlan& plan, const v1::JobSpec& spec,
                       const RoleConfigs& configs, bool on_gpu);

}  // namespace rankherd
