// This file carries a run's command-line overrides from the command that starts the run to the
// commands that resume it.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "job/settings.h"
#include "rankherd/stored/run.pb.h"

namespace rankherd {

using Overrides = std::vector<stored::Override>;

// Returns whether the dotted `key` is `section` or lies inside it.
bool IsWithin(std::string_view key, std::string_view section);

// Returns whether one of the "key=value" `assignments` sets `key` or a section that contains it.
bool IsAssigned(std::string_view key, const std::vector<std::string>& assignments);

// Returns the overrides in `earlier` that still apply to a command with these `assignments`.
// Overrides of the run's length, parallel layout and placement are never carried over.
Overrides CarriedOver(const Overrides& earlier, const std::vector<std::string>& assignments);

// Applies the `carried` overrides to `root`, and then the `assignments`.
absl::Status ApplyOverrides(Setting& root, const Overrides& carried,
                            const std::vector<std::string>& assignments);

// Returns the carried and the new overrides, to be stored in the run's history. Each has the value
// that its key has in `root`, so secrets that were extracted from `root` are not stored.
Overrides RecordOf(const Setting& root, Overrides carried,
                   const std::vector<std::string>& assignments);

}  // namespace rankherd
