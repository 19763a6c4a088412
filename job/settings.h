// This file represents a job file and its overrides as one tree. Every value records where it was
// written, for error messages.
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
// The maximum number of keys and values in a job file, counted after YAML aliases are expanded.
inline constexpr int kMaxSettings = 10000;

struct Setting {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  const Setting* Find(std::string_view child_key) const;
  // Follows a dotted key, in which a number indexes a list. Returns null if nothing is there.
  const Setting* At(std::string_view dotted) const;
  Setting* At(std::string_view dotted);

  Kind kind = Kind::kNull;
  // The key of this setting in its parent, if the parent is a map.
  std::string key;
  std::string scalar;
  bool quoted = false;
  std::vector<Setting> children;
  // Where the value was written, such as "job.yaml:12" or "override 'steps=3'".
  std::string origin;
  // The folder against which a relative path in this value is resolved.
  std::filesystem::path base;
};

// Parses YAML into a tree of settings. `origin` names the text in error messages, with a line
// number appended if `with_lines` is true.
absl::StatusOr<Setting> ParseSettings(const std::string& yaml, const std::string& origin,
                                      const std::filesystem::path& base, bool with_lines = true);

// Looks for a tab or a Unicode space in a place where YAML accepts only a plain space. Returns a
// message with the line and the name of the first such character, or nullopt if there is none.
std::optional<std::string> FindBadWhitespace(std::string_view yaml, const std::string& origin);

// Returns `setting` as one line of flow-style YAML, which ParseSettings() reads back unchanged.
std::string ToFlowYaml(const Setting& setting);

// Returns the leaf values by dotted key, formatted by ToFlowYaml(). A list that contains no map
// counts as one value.
std::map<std::string, std::string> Flatten(const Setting& root);

// Sets the value at the dotted key, and creates any missing maps on the way to it.
absl::Status Assign(Setting& root, std::string_view dotted, Setting value);

// Applies "key.path=value", where the value is YAML and a number in the path indexes a list.
absl::Status ApplyOverride(Setting& root, std::string_view assignment);

}  // namespace rankherd
