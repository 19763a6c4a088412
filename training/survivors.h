// What a job that recovers can go on from, judging by what its policy's ranks still hold.
#pragma once

#include <optional>
#include <span>

#include "plan/mesh.h"
#include "rankherd/wire/actors.pb.h"

namespace rankherd {

struct Salvage {
  stored::Checkpoint state;
  wire::RefillRequest refill;
  // That have to be refilled.
  int lost_ranks = 0;
};

// The newest finished step, if every part of it is still whole on some rank. `held` is by rank.
std::optional<Salvage> SalvageFrom(std::span<const wire::HeldState> held, const Mesh& mesh);

}  // namespace rankherd
