// This file plans which step can be had from the state that a trained role's ranks hold in memory,
// and which survivor of an ended job writes which file of its checkpoint.
#pragma once

#include <optional>
#include <span>

#include "rankherd/wire/trained_model.pb.h"

namespace rankherd {

// Returns the newest finished step that any of the ranks knows of. Its number is 0 if there is
// none.
wire::FinishedStep NewestCommitted(std::span<const wire::HeldState> ranks);

// Returns, for each survivor, the ranks of `role` whose checkpoint files it should write, starting
// with its own rank. Returns nullopt if no survivor holds an intact copy of some rank's shard of
// `step`.
std::optional<std::vector<std::vector<int>>> AssignShardsToSurvivors(
    std::span<const wire::SurvivorState> survivors, const stored::Checkpoint& step,
    const std::string& role);

// Returns, for each of a snapshot's `shards`, the survivor that should write its file, or -1 if no
// survivor has the shard's role. One on a node that has a copy is preferred.
std::vector<int> AssignStoredShards(std::span<const wire::SurvivorState> survivors,
                                    std::span<const wire::StoredShard> shards);

}  // namespace rankherd
