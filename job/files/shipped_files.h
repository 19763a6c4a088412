// This file packs the small files that `submit` sends with a job, for nodes that do not share the
// submitter's file system.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

inline constexpr int64_t kMaxShippedBytes = 16 << 20;
inline constexpr int kMaxShippedFiles = 2000;

// Adds to `run` the job's `files`, its Python files with the local modules that they import, its
// chat template and its data. A file cannot be sent if it exceeds the limits above, or if it
// contains one of `secrets`, because sent files are stored. For an entry of `files`, that is an
// error. Any other such file is skipped, with a notice in the result. A file that does not exist
// here is skipped silently, unless it is in `files`.
absl::StatusOr<std::vector<std::string>> PackFiles(
    wire::RunRequest& run, const std::map<std::string, std::string>& secrets = {});

// Adds to `run` only the Python files and the local modules that they import. Returns a notice for
// each Python file that cannot be sent.
std::vector<std::string> PackCode(wire::RunRequest& run,
                                  const std::map<std::string, std::string>& secrets = {});

// Returns the name of a secret whose value occurs in `contents`, or nullopt if there is none.
std::optional<std::string> SecretIn(std::string_view contents,
                                    const std::map<std::string, std::string>& secrets);

}  // namespace rankherd
