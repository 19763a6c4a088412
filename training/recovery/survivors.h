// This file plans recovery from the state that the policy's surviving ranks still hold in memory.
#pragma once

#include <optional>
#include <span>

#include "rankherd/wire/policy.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

struct PeerRecovery {
  stored::Checkpoint state;
  wire::RefillRequest refill;
  // The number of ranks that have lost their state and must copy it from a data-parallel peer.
  int lost_ranks = 0;
};

// Plans how to restore the newest finished step from data-parallel peers. `held` has one entry for
// each rank. Returns nullopt if no step has finished, or if some shard of that step is intact on no
// rank. With a ZeRO-sharded optimizer, the loss of any rank loses such a shard.
std::optional<PeerRecovery> PlanPeerRecovery(std::span<const wire::HeldState> held,
                                             const Mesh& mesh);

// Returns the state of the newest finished step that any surviving worker of an ended job knows of.
stored::Checkpoint NewestCommitted(std::span<const wire::SurvivorState> survivors);

// Returns, for each survivor, the ranks whose checkpoint files it should write, starting with its
// own rank. Returns nullopt if no survivor holds an intact copy of some rank's shard of `step`.
std::optional<std::vector<std::vector<int>>> AssignShardsToSurvivors(
    std::span<const wire::SurvivorState> survivors, const stored::Checkpoint& step);

}  // namespace rankherd
