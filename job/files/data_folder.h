// Finds the files of one split in a folder that `datasets` saved, or in a folder of shards.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

enum class DataSplit : uint8_t { kTrain, kValidation, kTest };

// Returns at least one file, in the order of their rows. If the names in the folder tell splits
// apart, as `datasets` reads them, only those of `split` are returned, and the test split stands in
// for a missing validation split. A folder that leaves the choice open is INVALID_ARGUMENT.
absl::StatusOr<std::vector<std::string>> FilesInDataFolder(const std::filesystem::path& folder,
                                                           DataSplit split);

}  // namespace rankherd
