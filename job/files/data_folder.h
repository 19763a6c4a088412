// This file finds the files of one data split, in a folder that Hugging Face `datasets` saved or in
// a folder of shards.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

enum class DataSplit : uint8_t { kTrain, kValidation, kTest };

// Returns the data files in `folder`, in the order of their rows. There is at least one. If the
// paths name splits by the conventions of `datasets`, only the files of `split` are returned, and
// the test split stands in for a missing validation split. Returns INVALID_ARGUMENT if no files
// match or the choice is ambiguous.
absl::StatusOr<std::vector<std::string>> FilesInDataFolder(const std::filesystem::path& folder,
                                                           DataSplit split);

}  // namespace rankherd
