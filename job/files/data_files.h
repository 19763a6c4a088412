// The files that a job's data, chat template and rewards stand for.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "job/files/data_folder.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

using Paths = std::vector<std::string>;

Paths TrainFiles(const v1::JobSpec& job);
Paths ValidationFiles(const v1::JobSpec& job);
// The one and then the other.
Paths DataFiles(const v1::JobSpec& job);

// Puts in place of each path those that `replace` gives for it, which are at least one.
void ReplaceDataFiles(v1::JobSpec& job,
                      const std::function<Paths(const std::string&, DataSplit)>& replace);

// Replaces each folder with its files, and each path with `*`, `?` or `[...]` with those that it
// matches, in order. A path that stands for nothing here stays, since another machine may have it.
absl::Status ExpandDataFiles(v1::JobSpec& job);

// The file that data.chat_template names, if it names one.
std::optional<std::string> TemplateFile(const v1::JobSpec& job);

// The file of a Python reward, unless the reward is in an installed module.
std::optional<std::string> RewardFile(const v1::JobSpec::Reward& term);

// The part of a path before any name that is a pattern.
std::string FixedPart(const std::string& pattern);

}  // namespace rankherd
