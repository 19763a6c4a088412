// This file records one step of the driver and the built-in actors as a Chrome trace (JSON), which
// Perfetto can open.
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

// Stops tracing and writes the trace to `file`. A failure to write the file is only a warning.
absl::Status EndTrace(Job& job, const TracedActors& actors, const fs::path& file);

}  // namespace rankherd
