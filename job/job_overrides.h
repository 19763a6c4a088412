// The overrides of a run, from the command that starts it to those that resume it.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "job/settings.h"
#include "rankherd/stored/run.pb.h"

namespace rankherd {

using Overrides = std::vector<stored::Override>;

// Whether `key` is `section`, or lies inside it.
bool IsWithin(std::string_view key, std::string_view section);

// Whether one of the assignments, each of which is "key=value", sets this key.
bool IsAssigned(std::string_view key, const std::vector<std::string>& assignments);

// Returns those of `earlier` that a command with these assignments carries over. The keys of a
// run's length, layout and placement belong to one command.
Overrides CarriedOver(const Overrides& earlier, const std::vector<std::string>& assignments);

// Applies what is carried over, and then the assignments.
absl::Status ApplyOverrides(Setting& root, const Overrides& carried,
                            const std::vector<std::string>& assignments);

// Returns them all for the run's history, with the values that they have in `root` now.
Overrides RecordOf(const Setting& root, Overrides carried,
                   const std::vector<std::string>& assignments);

}  // namespace rankherd
