// This file finds the user's Python functions that a job names, and their source files.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Returns whether `text` has the form FILE.py:FUNCTION or MODULE:FUNCTION.
bool IsPythonFunction(std::string_view text);

inline bool HasPythonDriver(const v1::JobSpec& job) { return IsPythonFunction(job.driver()); }

// Returns the source file of each Python function or class that the job names, by the key that
// names it. One from an installed module has no entry.
std::multimap<std::string, std::string> CodeFiles(const v1::JobSpec& job);

// Replaces each of CodeFiles() by the path that `replace` returns for it.
void ReplaceCodeFiles(v1::JobSpec& job,
                      const std::function<std::string(const std::string&)>& replace);

}  // namespace rankherd
