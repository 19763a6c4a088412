// This file finds run folders, and describes one from the ends of its files.
#pragma once

#include <map>
#include <vector>

#include "results/step_file.h"

namespace rankherd {

// Returns `folder` if it is a run folder, and otherwise the run folders in it, apart from links.
std::vector<fs::path> RunFoldersIn(const fs::path& folder);

// Returns the values of a job file by their dotted keys. Long values are cut short, and anything
// that looks like a secret is left out.
std::map<std::string, std::string> SettingsToShow(const std::string& yaml);

// Returns what docs/results.md#routes lists for a run.
ResultJson SummaryOfRun(const fs::path& run);

}  // namespace rankherd
