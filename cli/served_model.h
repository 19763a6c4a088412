// This file finds the model that `rankherd serve`, `chat` or `eval` is asked for.
#pragma once

#include <string>

#include "common/file.h"
#include "job/settings.h"

namespace rankherd {

// If `source` is a run folder or a checkpoint, returns the folder of its model, and otherwise "". A
// run gives its exported model, or its newest checkpoint if that is later. A checkpoint is exported
// into the folder `scratch`.
absl::StatusOr<std::string> TrainedModelIn(const std::string& source, const fs::path& scratch);

// Returns the job keys that come with `source`, which is a model, an adapter, a run folder or a
// checkpoint. A run also brings the way in which it wrote its prompts.
absl::StatusOr<Setting> SettingsForServing(const std::string& source, const fs::path& scratch);

}  // namespace rankherd
