// This file gives typed access to a JSON object of a model's config, and tracks which keys were
// read.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace rankherd {

// A ConfigReader keeps only the first error, and a failed read returns a harmless value, so the
// caller checks problem() once at the end. A null value counts as absent. A key that is read
// without a fallback is required.
class ConfigReader {
 public:
  struct Problem {
    std::string key;
    std::string message;
  };

  explicit ConfigReader(nlohmann::json object) : object_(std::move(object)) {}

  const nlohmann::json& Raw(const std::string& key) {
    static const nlohmann::json kNull;
    asked_.insert(key);
    return object_.contains(key) ? object_.at(key) : kNull;
  }

  // Returns whether `key` is written as null, which some families treat differently from absence.
  bool IsExplicitNull(const std::string& key) {
    return Raw(key).is_null() && object_.contains(key);
  }

  // Marks keys as read that do not change what transformers computes.
  void Ignore(std::initializer_list<const char*> keys) { asked_.insert(keys.begin(), keys.end()); }

  // Works like Size(), but also takes 0.
  int64_t Index(const std::string& key, int64_t fallback) {
    return Raw(key) == 0 ? 0 : Size(key, fallback);
  }

  int64_t Size(const std::string& key, std::optional<int64_t> fallback = {}) {
    const nlohmann::json& value = Raw(key);
    if (value.is_null() && fallback) return *fallback;
    if (value.is_number_integer() && value > 0 && value <= 1 << 24) return value.get<int64_t>();
    Fail(key, absl::StrCat("must be a whole number from 1 to 16777216, not ", value.dump()));
    return 1;
  }

  double Positive(const std::string& key, std::optional<double> fallback = {}) {
    const nlohmann::json& value = Raw(key);
    if (value.is_null() && fallback) return *fallback;
    if (value.is_number() && value > 0) return value.get<double>();
    Fail(key, absl::StrCat("must be a positive number, not ", value.dump()));
    return 1;
  }

  bool Flag(const std::string& key, bool fallback = false) {
    const nlohmann::json& value = Raw(key);
    if (value.is_boolean()) return value.get<bool>();
    if (!value.is_null()) Fail(key, absl::StrCat("must be true or false, not ", value.dump()));
    return fallback;
  }

  // Reads a list of non-negative integers.
  std::vector<int64_t> Indices(const std::string& key, std::vector<int64_t> fallback = {}) {
    const nlohmann::json& list = Raw(key);
    const auto is_index = [](const nlohmann::json& item) {
      return item.is_number_unsigned() && item <= 1 << 24;
    };
    if (list.is_array() && std::all_of(list.begin(), list.end(), is_index))
      return list.get<std::vector<int64_t>>();
    if (!list.is_null()) Fail(key, "must be a list of whole numbers from 0");
    return fallback;
  }

  // Returns a reader for the object under `key`, or for an empty object if the key is absent. Pass
  // it to Adopt() after reading it, so that its error is reported.
  ConfigReader Section(const std::string& key) {
    const nlohmann::json& given = Raw(key);
    if (!given.is_null() && !given.is_object()) Refuse(key);
    return ConfigReader(given.is_object() ? given : nlohmann::json::object());
  }

  void Adopt(const std::string& key, const ConfigReader& section) {
    if (const auto& problem = section.problem())
      Fail(absl::StrCat(key, ".", problem->key), problem->message);
  }

  // Records an error unless `key` is absent or equals `supported`, the one implemented value.
  void Only(const std::string& key, const nlohmann::json& supported) {
    if (!Raw(key).is_null() && Raw(key) != supported)
      Refuse(key, absl::StrCat("only ", supported.dump(), " is"));
  }

  void Refuse(const std::string& key, std::string_view instead = "") {
    Fail(key, absl::StrCat("= ", Raw(key).dump().substr(0, 200), " is not supported",
                           instead.empty() ? "" : "; ", instead));
  }

  void Fail(const std::string& key, const std::string& message) {
    if (!problem_) problem_ = {key, message};
  }

  // Returns the keys that were never read, except those whose value is null, false, 0 or empty.
  std::vector<std::string> UnreadKeys() const {
    std::vector<std::string> keys;
    for (const auto& [key, value] : object_.items()) {
      const bool is_off = value.empty() || value == false || value == 0;
      if (!asked_.contains(key) && !is_off) keys.push_back(key);
    }
    return keys;
  }

  const std::optional<Problem>& problem() const { return problem_; }

 private:
  const nlohmann::json object_;
  std::set<std::string> asked_;
  std::optional<Problem> problem_;
};

}  // namespace rankherd
