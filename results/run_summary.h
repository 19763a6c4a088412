// This file finds run folders, and describes one from the ends of its files.
#pragma once

#include <map>
#include <vector>

#include "results/step_file.h"

namespace rankherd {

// Returns `folder` if it is a run folder, and otherwise the run folders in it, apart from links.
std::vector<fs::path> RunFoldersIn(const fs::path& folder);

// The caller supplies the function that turns a job file into its values by key, because the
// controller must not depend on the job's schema.
using SettingsReader = std::map<std::string, std::string> (*)(const std::string& yaml);

// Returns what docs/results.md#routes lists for a run.
ResultJson SummaryOfRun(const fs::path& run, SettingsReader read_settings);

}  // namespace rankherd
