// The files that data.train and data.validation stand for.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

using Paths = std::vector<std::string>;

Paths TrainFiles(const v1::JobSpec& job);
Paths ValidationFiles(const v1::JobSpec& job);
// The one and then the other.
Paths DataFiles(const v1::JobSpec& job);

// Puts in place of each path those that `replace` gives for it, which are at least one.
void ReplaceDataFiles(v1::JobSpec& job, const std::function<Paths(const std::string&)>& replace);

// The files that an absolute path with `*`, `?` or `[...]` matches, in order. If there are none,
// the pattern itself, since another machine may have some.
Paths ExpandPattern(const std::string& pattern);

// The part of a path before any name that is a pattern.
std::string FixedPart(const std::string& pattern);

}  // namespace rankherd
