// The JSON of a model folder, which nobody has vouched for.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace rankherd {

inline constexpr int64_t kMaxJsonBytes = 100 << 20;

// Errors are INVALID_ARGUMENT and start with `origin`. Nesting is limited to 64 levels.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, const std::string& origin);

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path);

}  // namespace rankherd
