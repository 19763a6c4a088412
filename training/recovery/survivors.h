// What a job that recovers can go on from, judging by what its policy's ranks still hold.
#pragma once

#include <optional>
#include <span>

#include "rankherd/wire/policy.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

struct PeerRecovery {
  stored::Checkpoint state;
  wire::RefillRequest refill;
  // That have to be refilled.
  int lost_ranks = 0;
};

// The newest finished step, if every part of it is still whole on some rank. `held` is by rank.
std::optional<PeerRecovery> PlanPeerRecovery(std::span<const wire::HeldState> held,
                                             const Mesh& mesh);

// For a job that has ended: the newest finished step that any of these workers knows of.
stored::Checkpoint NewestCommitted(std::span<const wire::SurvivorState> survivors);

// Returns for each of them the ranks whose files it is to write, its own first. There is no answer
// if some rank's part of that step is whole on none of them.
std::optional<std::vector<std::vector<int>>> DivideShares(
    std::span<const wire::SurvivorState> survivors, const stored::Checkpoint& step);

}  // namespace rankherd
