// This file parses untrusted JSON, such as the files of a model folder.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace rankherd {

inline constexpr int64_t kMaxJsonBytes = 100 << 20;

// Parses a JSON object that is nested at most 64 levels deep. Any error is an INVALID_ARGUMENT
// whose message starts with `origin`.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, const std::string& origin);

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path);

}  // namespace rankherd
