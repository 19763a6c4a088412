#include "common/json_file.h"

#include <stdexcept>

#include "common/file.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {

absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, const std::string& origin) {
  const auto limit_depth = [](int depth, nlohmann::json::parse_event_t, const nlohmann::json&) {
    if (depth > 64) throw std::length_error("values are nested more than 64 deep");
    return true;
  };
  try {
    nlohmann::json json = nlohmann::json::parse(text, limit_depth);
    if (!json.is_object()) return Invalid(origin, ": this is not a JSON object");
    return json;
  } catch (const std::exception& error) {
    // Strip the library's prefix from a message such as "[json.exception.parse_error.101] ...".
    const std::string_view what = error.what();
    return Invalid(origin, ": ", what.starts_with('[') ? what.substr(what.find(']') + 2) : what);
  }
}

absl::StatusOr<nlohmann::json> ReadJsonObject(const fs::path& path) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path.string());
  const absl::StatusOr<std::string> text = ReadFile(path, kMaxJsonBytes);
  if (!text.ok()) return Invalid(text.status().message());
  return ParseJsonObject(*text, path.string());
}

}  // namespace rankherd
