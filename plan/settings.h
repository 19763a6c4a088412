// A job file and its overrides as one tree, in which every value remembers where it was written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

inline constexpr int64_t kMaxJobFileBytes = 1 << 20;
inline constexpr int kMaxSettingDepth = 32;
// Counted with aliases expanded.
inline constexpr int kMaxSettings = 10000;

struct Setting {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  const Setting* Find(std::string_view child_key) const;

  Kind kind = Kind::kNull;
  // Of a map's entry.
  std::string key;
  std::string scalar;
  bool quoted = false;
  std::vector<Setting> children;
  // "job.yaml:12", or "override 'steps=3'".
  std::string origin;
  // What a relative path in this value starts from.
  std::filesystem::path base;
};

// `origin` names the text in errors. With `with_lines`, line numbers are added to it.
absl::StatusOr<Setting> ParseSettings(const std::string& yaml, const std::string& origin,
                                      const std::filesystem::path& base, bool with_lines = true);

// Applies "key.path=value", where the value is YAML and a number in the path indexes a list.
absl::Status ApplyOverride(Setting& root, std::string_view assignment);

}  // namespace rankherd
