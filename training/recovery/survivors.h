// This file plans recovery from the state that a trained role's surviving ranks still hold in
// memory.
#pragma once

#include <optional>
#include <span>

#include "rankherd/wire/trained_model.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

struct PeerRecovery {
  wire::RefillRequest refill;
  // The number of ranks that have lost their state and must copy it from a data-parallel peer.
  int lost_ranks = 0;
};

// Plans how to restore `version` of a role's weights from data-parallel peers. `held` has one entry
// for each rank. Returns nullopt if some shard of that version is intact on no rank. With a
// ZeRO-sharded optimizer, the loss of any rank loses such a shard.
std::optional<PeerRecovery> PlanPeerRecovery(std::span<const wire::HeldState> held,
                                             const Mesh& mesh, int64_t version);

// Returns the state of the newest finished step that any surviving worker of an ended job knows of.
stored::Checkpoint NewestCommitted(std::span<const wire::SurvivorState> survivors);

// Returns, for each survivor, the ranks of `role` whose checkpoint files it should write, starting
// with its own rank. Returns nullopt if no survivor holds an intact copy of some rank's shard of
// `step`.
std::optional<std::vector<std::vector<int>>> AssignShardsToSurvivors(
    std::span<const wire::SurvivorState> survivors, const stored::Checkpoint& step,
    const std::string& role);

}  // namespace rankherd
