#include "job/schema/job_schema.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/util/time_util.h"
#include "job/files/data_files.h"
#include "job/files/python_code.h"
#include "job/schema/free_form.h"
#include "job/schema/key_hints.h"
#include "nlohmann/json.hpp"

namespace rankherd {
namespace {

namespace pb = google::protobuf;
using Kind = Setting::Kind;

std::string Dotted(const std::string& parent, std::string_view key) {
  return parent.empty() ? std::string(key) : absl::StrCat(parent, ".", key);
}

absl::Status MustBe(const Setting& setting, const std::string& key, std::string_view wanted) {
  const std::string found = setting.kind == Kind::kScalar ? absl::StrCat("'", setting.scalar, "'")
                            : setting.kind == Kind::kList ? "a list"
                            : setting.kind == Kind::kMap  ? "a map"
                                                          : "empty";
  return Invalid(setting.origin, ": ", key.empty() ? "a job" : key, " must be ", wanted, ", not ",
                 found);
}

std::optional<double> NumberIn(const Setting& setting) {
  double number = 0;
  const std::string digits = absl::StrReplaceAll(setting.scalar, {{"_", ""}});
  if (!absl::SimpleAtod(digits, &number) || !std::isfinite(number)) return std::nullopt;
  return number;
}

std::optional<bool> BoolIn(const Setting& setting) {
  const std::string word = absl::AsciiStrToLower(setting.scalar);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

// Parses a number and checks it against `rule`. If `limit` is given, the number must be an integer,
// and `limit` bounds its magnitude where `rule` sets no bound.
absl::StatusOr<double> BindNumber(const Setting& setting, const std::string& key,
                                  const v1::Key& rule, std::optional<double> limit) {
  const std::optional<double> number = NumberIn(setting);
  if (!number || (limit && *number != std::floor(*number))) {
    return MustBe(
        setting, key,
        absl::StrCat(limit ? "a whole number" : "a number", rule.or_auto() ? " or auto" : ""));
  }
  const double max = rule.has_max() ? rule.max() : limit.value_or(HUGE_VAL);
  const double min = rule.has_min() ? rule.min() : -limit.value_or(HUGE_VAL);
  if (*number > max)
    return MustBe(setting, key, absl::StrCat("at most ", static_cast<int64_t>(max)));
  if (*number < min)
    return MustBe(setting, key, absl::StrCat("at least ", static_cast<int64_t>(min)));
  // The workers compute with job settings in fp32.
  if (std::abs(*number) > std::numeric_limits<float>::max())
    return MustBe(setting, key, "a number that fits in fp32");
  if (rule.has_above() && *number <= rule.above()) {
    return MustBe(setting, key, absl::StrCat("above ", rule.above()));
  }
  return *number;
}

fs::path AbsolutePath(const fs::path& base, const std::string& text) {
  const auto home = GetEnv("HOME");
  const fs::path path = home && text.starts_with("~/") ? *home + text.substr(1) : text;
  std::error_code error;
  // lexically_normal() would give the wrong path for ".." after a symbolic link.
  const fs::path parent = fs::weakly_canonical((base / path).parent_path(), error);
  return error ? base / path : parent / path.filename();
}

std::optional<fs::path> FindInPath(const std::string& name) {
  const auto folders = GetEnv("PATH");
  if (!folders || absl::StrContains(name, '/')) return std::nullopt;
  for (const std::string_view folder : absl::StrSplit(*folders, ':')) {
    fs::path program = fs::path(folder) / name;
    std::error_code error;
    if (program.is_absolute() && fs::is_regular_file(program, error) &&
        access(program.c_str(), X_OK) == 0)
      return program;
  }
  return std::nullopt;
}

// Returns the name of a model folder next to `path` that `path` probably misspells. Names with
// different digits are taken to be different models, since `path` may name one on the Hub.
std::optional<std::string> ModelFolderLike(const fs::path& path) {
  const auto digits = [](std::string name) {
    std::erase_if(name, [](char c) { return !absl::ascii_isdigit(c); });
    return name;
  };
  const std::string wanted = path.filename().string();
  std::vector<std::string> names;
  for (const fs::path& folder : FolderEntries(path.parent_path())) {
    const std::string name = folder.filename().string();
    if (digits(name) == digits(wanted) && std::abs(std::ssize(name) - std::ssize(wanted)) <= 1 &&
        Exists(folder / "config.json"))
      names.push_back(name);
  }
  return Nearest(wanted, names);
}

absl::StatusOr<std::string> BindString(const Setting& setting, const std::string& key,
                                       const v1::Key& rule) {
  const std::string& text = setting.scalar;
  if (setting.kind != Kind::kScalar || text.empty()) return MustBe(setting, key, "text");
  if (std::ranges::count(rule.one_of(), text) > 0) return text;
  if (rule.path() == v1::Key::NOT_A_PATH) {
    if (rule.one_of().empty()) return text;
    return MustBe(setting, key, absl::StrJoin(rule.one_of(), " or "));
  }
  const bool may_be_program = rule.path() == v1::Key::PROGRAM_OR_FUNCTION;
  if (rule.path() == v1::Key::FILE_AND_FUNCTION || (may_be_program && IsPythonFunction(text))) {
    const size_t colon = text.rfind(':');
    if (colon == std::string::npos) {
      const std::string words = absl::StrJoin(rule.one_of(), " or ");
      return MustBe(
          setting, key,
          words.empty() ? "FILE.py:FUNCTION or MODULE:FUNCTION" : words + ", or FILE.py:FUNCTION");
    }
    const std::string_view source(text.data(), colon);
    if (!source.ends_with(".py") && !absl::StrContains(source, '/')) return text;
    return AbsolutePath(setting.base, text.substr(0, colon)).string() + text.substr(colon);
  }
  const fs::path path = AbsolutePath(setting.base, text);
  if (rule.path() == v1::Key::PROGRAM || may_be_program)
    return FindInPath(text).value_or(path).string();
  if (rule.or_dataset() && IsHubDataset(text, setting.base)) return text;
  const bool hub_name = rule.path() == v1::Key::FOLDER_OR_HUB_NAME && !Exists(path) &&
                        absl::ascii_isalnum(text.front()) && std::ranges::count(text, '/') <= 1;
  if (!hub_name) return path.string();
  const std::optional<std::string> meant = ModelFolderLike(path);
  if (!meant) return text;
  return Invalid(setting.origin, ": ", key, ": there is no folder ", text, "; did you mean ",
                 (fs::path(text).parent_path() / *meant).string(), "?");
}

absl::Status BindDuration(const Setting& setting, const std::string& key, pb::Message& message) {
  absl::Duration duration;
  if (const auto seconds = NumberIn(setting)) {
    duration = absl::Seconds(*seconds);
  } else if (!absl::ParseDuration(setting.scalar, &duration)) {
    duration = absl::ZeroDuration();
  }
  if (duration < absl::Milliseconds(1) || duration > absl::Hours(24 * 365)) {
    return MustBe(setting, key, "a time from 1ms to a year, such as 30s, 15m or 2h");
  }
  message.CopyFrom(pb::util::TimeUtil::MillisecondsToDuration(absl::ToInt64Milliseconds(duration)));
  return absl::OkStatus();
}

// Converts a free-form setting to JSON. If `verbatim` is true, scalars stay strings, so that an
// environment variable set to 1.10 does not become 1.1.
nlohmann::ordered_json FreeValue(const Setting& setting, bool verbatim) {
  if (setting.kind == Kind::kNull) return nullptr;
  if (setting.kind == Kind::kList) {
    nlohmann::ordered_json list = nlohmann::ordered_json::array();
    for (const Setting& item : setting.children) list.push_back(FreeValue(item, verbatim));
    return list;
  }
  if (setting.kind == Kind::kMap) {
    nlohmann::ordered_json map = nlohmann::ordered_json::object();
    for (const Setting& entry : setting.children) map[entry.key] = FreeValue(entry, verbatim);
    return map;
  }
  if (verbatim || setting.quoted || setting.scalar.starts_with('_')) return setting.scalar;
  if (const std::optional<bool> flag = BoolIn(setting)) return *flag;
  const std::string digits = absl::StrReplaceAll(setting.scalar, {{"_", ""}});
  if (int64_t whole = 0; absl::SimpleAtoi(digits, &whole)) return whole;
  if (uint64_t whole = 0; absl::SimpleAtoi(digits, &whole)) return whole;
  if (uint64_t whole = 0; digits.starts_with("0x") && absl::SimpleHexAtoi(digits, &whole))
    return whole;
  if (const std::optional<double> number = NumberIn(setting)) return *number;
  return setting.scalar;
}

absl::Status BindFreeMap(const Setting& setting, const std::string& key,
                         const pb::FieldDescriptor& field, pb::Message& message) {
  if (setting.kind != Kind::kMap) return MustBe(setting, key, "a map of keys");
  const pb::FieldDescriptor* json_field = JsonFieldOf(field);
  const std::string json = FreeValue(setting, /*verbatim=*/json_field == nullptr).dump();
  const pb::Reflection& reflection = *message.GetReflection();
  if (json_field != nullptr) reflection.SetString(&message, json_field, json);
  const absl::Status read =
      pb::json::JsonStringToMessage(json, reflection.MutableMessage(&message, &field));
  return read.ok() ? read : Invalid(setting.origin, ": ", key, ": ", read.message());
}

absl::Status UnknownKey(const Setting& entry, const std::string& parent,
                        const pb::Descriptor& type) {
  if (parent == "rollout.parallel" && (entry.key == "pp" || entry.key == "ep")) {
    return Invalid(entry.origin, ": the rollout has no ", entry.key,
                   "; rollout.parallel.tp divides its layers' weights and its experts");
  }
  const std::optional<std::string> meant = KeyMeantBy(entry, parent);
  std::vector<std::string_view> keys;
  for (const pb::FieldDescriptor* key : KeysOf(type)) keys.push_back(key->name());
  return Invalid(entry.origin, ": unknown key '", OneLine(Dotted(parent, entry.key)), "'; ",
                 meant ? absl::StrCat("did you mean '", *meant, "'?")
                       : absl::StrCat("the keys there are ", absl::StrJoin(keys, ", ")));
}

// Binds a list of strings. A single string is accepted as a list of one.
absl::Status BindTexts(const Setting& setting, const std::string& key,
                       const pb::FieldDescriptor& field, pb::Message& message) {
  for (const Setting& item :
       setting.kind == Kind::kList ? setting.children : std::vector{setting}) {
    RH_ASSIGN(std::string text, BindString(item, key, field.options().GetExtension(v1::key)));
    const pb::Reflection& reflection = *message.GetReflection();
    if (field.is_repeated()) {
      reflection.AddString(&message, &field, std::move(text));
    } else if (reflection.HasField(message, &field)) {
      reflection.AddString(&message, ContinuationOf(field), std::move(text));
    } else {
      reflection.SetString(&message, &field, std::move(text));
    }
  }
  return absl::OkStatus();
}

absl::Status BindNumbers(const Setting& setting, const std::string& key,
                         const pb::FieldDescriptor& field, pb::Message& message) {
  const bool whole = field.cpp_type() == pb::FieldDescriptor::CPPTYPE_INT32;
  if (setting.kind != Kind::kList)
    return MustBe(setting, key, whole ? "a list of whole numbers" : "a list of numbers");
  const v1::Key& rule = field.options().GetExtension(v1::key);
  for (const Setting& item : setting.children) {
    if (whole) {
      RH_ASSIGN(const double count,
                BindNumber(item, key, rule, std::numeric_limits<int32_t>::max()));
      message.GetReflection()->AddInt32(&message, &field, static_cast<int32_t>(count));
    } else {
      RH_ASSIGN(const double number, BindNumber(item, key, rule, std::nullopt));
      message.GetReflection()->AddDouble(&message, &field, number);
    }
  }
  return absl::OkStatus();
}

class Binder {
 public:
  Binder(std::map<std::string, std::string>& origins, bool runs_grpo)
      : origins_(origins), runs_grpo_(runs_grpo) {}

  absl::Status BindMessage(const Setting& setting, const std::string& key, pb::Message& message) {
    const pb::Descriptor& type = *message.GetDescriptor();
    if (&type == pb::Duration::descriptor()) return BindDuration(setting, key, message);
    if (setting.kind != Kind::kMap) return MustBe(setting, key, "a map of keys");
    const std::vector<const pb::FieldDescriptor*> fields = KeysOf(type);
    for (const Setting& entry : setting.children) {
      if (std::ranges::count(fields, type.FindFieldByName(entry.key)) == 0)
        return UnknownKey(entry, key, type);
    }
    for (const pb::FieldDescriptor* field : fields)
      RH_TRY(BindField(setting, key, *field, message));
    return absl::OkStatus();
  }

 private:
  absl::Status BindField(const Setting& parent, const std::string& parent_key,
                         const pb::FieldDescriptor& field, pb::Message& message) {
    const std::string key = Dotted(parent_key, field.name());
    const v1::Key& rule = field.options().GetExtension(v1::key);
    const Setting* given = parent.Find(field.name());
    if (given != nullptr && given->kind != Kind::kNull) {
      origins_[key] = given->origin;
      return BindValue(*given, key, field, message);
    }
    if (rule.required() || (rule.required_by_grpo() && runs_grpo_))
      return Invalid(parent.origin, ": the key '", key, "' is required");
    if (!rule.has_default_()) return absl::OkStatus();
    RH_ASSIGN(const Setting fallback, ParseSettings(rule.default_(), parent.origin, {}, false));
    return BindValue(fallback, key, field, message);
  }

  absl::Status BindValue(const Setting& setting, const std::string& key,
                         const pb::FieldDescriptor& field, pb::Message& message) {
    const v1::Key& rule = field.options().GetExtension(v1::key);
    const pb::Reflection& reflection = *message.GetReflection();
    if (field.is_repeated()) {
      if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_STRING)
        return BindTexts(setting, key, field, message);
      return field.message_type() != nullptr ? BindList(setting, key, field, message)
                                             : BindNumbers(setting, key, field, message);
    }
    if (ContinuationOf(field) != nullptr && !setting.children.empty())
      return BindTexts(setting, key, field, message);
    if (field.message_type() == pb::Struct::descriptor())
      return BindFreeMap(setting, key, field, message);
    if (rule.or_auto() && setting.scalar == "auto") return absl::OkStatus();
    switch (field.cpp_type()) {
      case pb::FieldDescriptor::CPPTYPE_MESSAGE:
        return BindMessage(setting, key, *reflection.MutableMessage(&message, &field));
      case pb::FieldDescriptor::CPPTYPE_STRING: {
        RH_ASSIGN(std::string text, BindString(setting, key, rule));
        reflection.SetString(&message, &field, std::move(text));
        break;
      }
      case pb::FieldDescriptor::CPPTYPE_BOOL: {
        const std::optional<bool> flag = BoolIn(setting);
        if (!flag) return MustBe(setting, key, "true or false");
        reflection.SetBool(&message, &field, *flag);
        break;
      }
      case pb::FieldDescriptor::CPPTYPE_INT32: {
        RH_ASSIGN(const double number,
                  BindNumber(setting, key, rule, std::numeric_limits<int32_t>::max()));
        reflection.SetInt32(&message, &field, static_cast<int32_t>(number));
        break;
      }
      case pb::FieldDescriptor::CPPTYPE_INT64: {
        RH_ASSIGN(const double number, BindNumber(setting, key, rule, 0x1p53 - 1));
        reflection.SetInt64(&message, &field, static_cast<int64_t>(number));
        break;
      }
      default: {
        RH_ASSIGN(const double number, BindNumber(setting, key, rule, std::nullopt));
        reflection.SetDouble(&message, &field, number);
      }
    }
    return absl::OkStatus();
  }

  // Binds a list of messages. A single map is accepted as a list of one.
  absl::Status BindList(const Setting& setting, const std::string& key,
                        const pb::FieldDescriptor& field, pb::Message& message) {
    const std::vector<Setting> items =
        setting.kind == Kind::kMap ? std::vector{setting} : setting.children;
    if (items.empty()) return MustBe(setting, key, "a list of at least one map");
    for (size_t i = 0; i < items.size(); ++i) {
      const std::string item_key = absl::StrCat(key, ".", i);
      origins_[item_key] = items[i].origin;
      RH_TRY(
          BindMessage(items[i], item_key, *message.GetReflection()->AddMessage(&message, &field)));
    }
    return absl::OkStatus();
  }

  std::map<std::string, std::string>& origins_;
  const bool runs_grpo_;
};

}  // namespace

const pb::FieldDescriptor* ContinuationOf(const pb::FieldDescriptor& key) {
  return key.containing_type()->FindFieldByName(key.options().GetExtension(v1::key).continued_in());
}

std::vector<const pb::FieldDescriptor*> KeysOf(const pb::Descriptor& section) {
  std::vector<const pb::FieldDescriptor*> keys(section.field_count());
  for (int i = 0; i < section.field_count(); ++i) keys[i] = section.field(i);
  for (int i = 0; i < section.field_count(); ++i) {
    std::erase(keys, ContinuationOf(*section.field(i)));
    std::erase(keys, JsonFieldOf(*section.field(i)));
  }
  return keys;
}

std::string BoundJob::OriginOf(std::string key) const {
  while (!origins.contains(key)) {
    const size_t dot = key.rfind('.');
    key.resize(dot == std::string::npos ? 0 : dot);
  }
  return origins.at(key);
}

absl::StatusOr<BoundJob> BindJob(const Setting& root) {
  BoundJob job;
  job.origins[""] = root.origin;
  const Setting* driver = root.Find("driver");
  RH_TRY(Binder(job.origins, driver == nullptr || driver->kind == Kind::kNull)
             .BindMessage(root, "", job.spec));
  return job;
}

}  // namespace rankherd
