// This file finds the files that a job's data and chat template keys refer to.
#pragma once

#include <filesystem>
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
// Returns the training files, followed by the validation files.
Paths DataFiles(const v1::JobSpec& job);

// Replaces each of the job's data paths by the paths that `replace` returns for it. `replace` must
// return at least one path.
void ReplaceDataFiles(v1::JobSpec& job,
                      const std::function<Paths(const std::string&, DataSplit)>& replace);

// Replaces each data folder by its files, and each glob pattern (`*`, `?` or `[...]`) by its
// matches, in order. A path that matches nothing is kept, because it may exist on another machine.
absl::Status ExpandDataFiles(v1::JobSpec& job);

// Returns whether `text` has the form OWNER/NAME[:CONFIG[:SPLIT]], and cannot mean a data file or a
// path in the folder `base`.
bool IsHubDataset(const std::string& text, const std::filesystem::path& base);
// Returns whether a resolved path is for the package `datasets` to load. That is a hub name, or a
// local folder followed by :CONFIG[:SPLIT].
bool IsForDatasets(const std::string& path);

// Returns the file that data.chat_template names, or nullopt if it names no file.
std::optional<std::string> TemplateFile(const v1::JobSpec& job);

// Returns the leading components of `pattern`, up to the first one that has a wildcard.
std::string FixedPart(const std::string& pattern);

}  // namespace rankherd
