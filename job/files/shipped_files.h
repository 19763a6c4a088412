// The small files that `submit` sends along with a job, for nodes that do not see them.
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

// Adds to `run` its job's `files`, its rewards' files with the neighbours that they import, its
// chat template and its data, as far as they are here and fit. Returns a notice for each that does
// not fit; for one of `files`, that is an error. What is sent is stored, so the same goes for a
// file that holds one of `secrets`.
absl::StatusOr<std::vector<std::string>> PackFiles(
    wire::RunRequest& run, const std::map<std::string, std::string>& secrets = {});

// Does that for the rewards alone.
std::vector<std::string> PackRewards(wire::RunRequest& run,
                                     const std::map<std::string, std::string>& secrets = {});

// Returns the name of a secret that a file with these contents would give away.
std::optional<std::string> SecretIn(std::string_view contents,
                                    const std::map<std::string, std::string>& secrets);

}  // namespace rankherd
