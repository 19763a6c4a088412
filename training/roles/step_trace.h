// One step as the driver and the built-in actors saw it, in the JSON format that Perfetto opens.
#pragma once

#include "common/file.h"
#include "training/roles/model_actors.h"
#include "training/roles/reward_role.h"

namespace rankherd {

struct TracedActors {
  const v1::JobSpec& spec;
  const ModelActors& models;
  const RewardActors& reward;
};

void BeginTrace(const TracedActors& actors);

// A file that cannot be written is only warned of.
absl::Status EndTrace(Job& job, const TracedActors& actors, const fs::path& file);

}  // namespace rankherd
