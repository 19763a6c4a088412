// A job file and its overrides as one tree, in which every value remembers where it was written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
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
  // Follows a dotted key, in which a number indexes a list. Returns null if nothing is there.
  const Setting* At(std::string_view dotted) const;
  Setting* At(std::string_view dotted);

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

// Returns the place and the name of the first character in `yaml` that looks like a space and is
// none to YAML, if there is one where that matters.
std::optional<std::string> FindFalseBlank(std::string_view yaml, const std::string& origin);

// Returns one line, which ParseSettings() reads as the same values.
std::string ToFlowYaml(const Setting& setting);

// Returns the values by dotted key, as ToFlowYaml() writes them. A list without maps is one value.
std::map<std::string, std::string> Flatten(const Setting& root);

// Replaces what is at the dotted key, and adds any maps on the way there.
absl::Status Assign(Setting& root, std::string_view dotted, Setting value);

// Applies "key.path=value", where the value is YAML and a number in the path indexes a list.
absl::Status ApplyOverride(Setting& root, std::string_view assignment);

}  // namespace rankherd
