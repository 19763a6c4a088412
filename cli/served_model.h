// This file finds the model that `rankherd serve` or `rankherd chat` is asked for.
#pragma once

#include <string>

#include "common/file.h"
#include "job/settings.h"

namespace rankherd {

// Returns the job keys that come with `source`, which is a model, an adapter, a run folder or a
// checkpoint. A run gives its exported model, or its newest checkpoint if that is later, and also
// the way in which it wrote its prompts. A checkpoint is exported into the folder `scratch`.
absl::StatusOr<Setting> SettingsForServing(const std::string& source, const fs::path& scratch);

}  // namespace rankherd
