#include "job/settings.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"
#include "yaml-cpp/depthguard.h"
#include "yaml-cpp/emitfromevents.h"
#include "yaml-cpp/yaml.h"

namespace rankherd {
namespace {

struct YamlReader {
  std::string Where(const YAML::Mark& mark) const {
    return with_lines && !mark.is_null() ? absl::StrCat(origin, ":", mark.line + 1) : origin;
  }

  absl::Status TooDeep(const YAML::Mark& mark) const {
    return Invalid(Where(mark), ": values are nested more than ", kMaxSettingDepth, " deep");
  }

  absl::StatusOr<Setting> Convert(const YAML::Node& node, const YAML::Mark& mark, int depth) {
    if (depth > kMaxSettingDepth) return TooDeep(mark);
    Setting setting;
    setting.origin = Where(mark);
    setting.base = base;
    if (node.IsScalar()) {
      setting.kind = Setting::Kind::kScalar;
      setting.scalar = node.Scalar();
      setting.quoted = node.Tag() == "!";
      bytes += std::ssize(setting.scalar);
      if (ValidUtf8(setting.scalar) != setting.scalar) {
        return Invalid(setting.origin, ": this is not UTF-8; save the file as UTF-8");
      }
      // A no-break space is rejected here because a free-form map such as `kwargs` has no schema.
      // There, the space would silently turn a number such as `3` into a string.
      static constexpr LazyRE2 kMisplaced = {R"((?:^|^\w+:)\x{a0}|\x{a0}$)"};
      if (!setting.quoted && RE2::PartialMatch(setting.scalar, *kMisplaced)) {
        return Invalid(setting.origin,
                       ": this line has a no-break space (U+00A0) beside a key or a value; use a "
                       "plain space, or quote the value");
      }
    }
    if (++count > kMaxSettings || bytes > kMaxJobFileBytes) {
      return Invalid(setting.origin, ": with aliases expanded, there are more than ", kMaxSettings,
                     " values or 1 MiB of text");
    }
    if (node.IsSequence()) {
      setting.kind = Setting::Kind::kList;
      for (const YAML::Node& item : node) {
        RH_ASSIGN(setting.children.emplace_back(), Convert(item, item.Mark(), depth + 1));
      }
    } else if (node.IsMap()) {
      setting.kind = Setting::Kind::kMap;
      for (const auto& entry : node) RH_TRY(AddEntry(setting, entry.first, entry.second, depth));
    }
    return setting;
  }

  absl::Status AddEntry(Setting& map, const YAML::Node& key, const YAML::Node& value, int depth) {
    RH_ASSIGN(const Setting name, Convert(key, key.Mark(), depth + 1));
    if (name.kind != Setting::Kind::kScalar) return Invalid(name.origin, ": a key must be a word");
    if (const Setting* earlier = map.Find(name.scalar)) {
      return Invalid(name.origin, ": '", name.scalar, "' is already set at ", earlier->origin);
    }
    RH_ASSIGN(Setting child, Convert(value, key.Mark(), depth + 1));
    child.key = name.scalar;
    map.children.push_back(std::move(child));
    return absl::OkStatus();
  }

  const std::string& origin;
  const std::filesystem::path& base;
  bool with_lines;
  int count = 0;
  int64_t bytes = 0;
};

// Returns whether anything follows the first YAML document. YAML::Load() would ignore it.
bool HasTrailingText(const std::string& yaml) {
  std::istringstream stream(yaml);
  YAML::Parser parser(stream);
  YAML::Emitter discarded;
  YAML::EmitFromEvents sink(discarded);
  parser.HandleNextDocument(sink);
  return static_cast<bool>(parser);
}

absl::StatusOr<Setting*> Descend(Setting& parent, std::string_view step,
                                 const std::string& origin) {
  if (parent.kind == Setting::Kind::kList) {
    size_t index = 0;
    if (absl::SimpleAtoi(step, &index) && index < parent.children.size()) {
      return &parent.children[index];
    }
    return Invalid(origin, ": '", parent.key, "' is a list of ", parent.children.size(),
                   ", so a position from 0 must follow it, not '", step, "'");
  }
  if (parent.kind == Setting::Kind::kScalar) {
    return Invalid(origin, ": '", parent.key, "' is a single value and has no key '", step, "'");
  }
  parent.kind = Setting::Kind::kMap;
  const auto found = std::ranges::find(parent.children, step, &Setting::key);
  if (found != parent.children.end()) return &*found;
  Setting& child = parent.children.emplace_back();
  child.key = step;
  child.origin = origin;
  return &child;
}

void Emit(YAML::Emitter& out, const Setting& setting) {
  if (setting.kind == Setting::Kind::kNull) {
    out << YAML::Null;
  } else if (setting.kind == Setting::Kind::kScalar) {
    out << (setting.quoted ? YAML::DoubleQuoted : YAML::Auto) << setting.scalar;
  } else {
    const bool is_map = setting.kind == Setting::Kind::kMap;
    out << YAML::Flow << (is_map ? YAML::BeginMap : YAML::BeginSeq);
    for (const Setting& child : setting.children) {
      if (is_map) out << YAML::Auto << child.key;
      Emit(out, child);
    }
    out << (is_map ? YAML::EndMap : YAML::EndSeq);
  }
}

void FlattenInto(const Setting& setting, const std::string& key,
                 std::map<std::string, std::string>& values) {
  const bool is_map = setting.kind == Setting::Kind::kMap;
  if (!is_map && std::ranges::count(setting.children, Setting::Kind::kMap, &Setting::kind) == 0) {
    values[key] = ToFlowYaml(setting);
    return;
  }
  for (size_t i = 0; i < setting.children.size(); ++i) {
    const Setting& child = setting.children[i];
    FlattenInto(child,
                absl::StrCat(key, key.empty() ? "" : ".", is_map ? child.key : absl::StrCat(i)),
                values);
  }
}

}  // namespace

const Setting* Setting::At(std::string_view dotted) const {
  const Setting* found = this;
  for (const std::string_view step : absl::StrSplit(dotted, '.')) {
    if (size_t index = 0; found->kind == Kind::kList) {
      found = absl::SimpleAtoi(step, &index) && index < found->children.size()
                  ? &found->children[index]
                  : nullptr;
    } else {
      found = found->Find(step);
    }
    if (found == nullptr) break;
  }
  return found;
}

Setting* Setting::At(std::string_view dotted) {
  return const_cast<Setting*>(std::as_const(*this).At(dotted));
}

const Setting* Setting::Find(std::string_view child_key) const {
  const auto found = std::ranges::find(children, child_key, &Setting::key);
  return found == children.end() ? nullptr : &*found;
}

absl::StatusOr<Setting> ParseSettings(const std::string& yaml, const std::string& origin,
                                      const std::filesystem::path& base, bool with_lines) {
  YamlReader reader = {.origin = origin, .base = base, .with_lines = with_lines};
  try {
    RH_ASSIGN(Setting root, reader.Convert(YAML::Load(yaml), YAML::Mark::null_mark(), 0));
    if (!HasTrailingText(yaml)) return root;
    return Invalid(origin,
                   ": more text follows the first YAML document; look for a stray --- or bracket");
  } catch (const YAML::DeepRecursion& error) {
    return reader.TooDeep(error.mark);
  } catch (const YAML::Exception& error) {
    return Invalid(reader.Where(error.mark), ": this is not valid YAML: ", error.msg);
  }
}

std::optional<std::string> FindBadWhitespace(std::string_view yaml, const std::string& origin) {
  // YAML forbids tabs in indentation. A Unicode space causes errors before a key, inside a key, or
  // just after a key's colon.
  static constexpr LazyRE2 kTab = {R"(^ *\t\s*[^\s#])"};
  static constexpr LazyRE2 kOther = {
      R"(^[^#"':]*?(?:: *)?([\x{a0}\x{2000}-\x{200b}\x{202f}\x{3000}]))"};
  int number = 0;
  for (const std::string_view line : absl::StrSplit(yaml, '\n')) {
    ++number;
    std::string blank;
    const bool has_tab = RE2::PartialMatch(line, *kTab);
    if (!has_tab && !RE2::PartialMatch(line, *kOther, &blank)) continue;
    return absl::StrCat(origin, ":", number, ": this line has ",
                        has_tab             ? "a tab in its indentation"
                        : blank == "\u00a0" ? "a no-break space (U+00A0)"
                        : blank == "\u200b" ? "a zero-width space (U+200B)"
                                            : "one of Unicode's special spaces",
                        ", where YAML takes only plain spaces");
  }
  return std::nullopt;
}

std::string ToFlowYaml(const Setting& setting) {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  Emit(out, setting);
  return out.c_str();
}

std::map<std::string, std::string> Flatten(const Setting& root) {
  std::map<std::string, std::string> values;
  FlattenInto(root, "", values);
  return values;
}

absl::Status Assign(Setting& root, std::string_view dotted, Setting value) {
  const std::vector<std::string_view> steps = absl::StrSplit(dotted, '.');
  if (steps.size() > kMaxSettingDepth) return Invalid(value.origin, ": the key is nested too deep");
  Setting* target = &root;
  for (const std::string_view step : steps) {
    RH_ASSIGN(target, Descend(*target, step, value.origin));
  }
  value.key = target->key;
  *target = std::move(value);
  return absl::OkStatus();
}

absl::Status ApplyOverride(Setting& root, std::string_view assignment) {
  const std::string origin = absl::StrCat("override '", assignment, "'");
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos || equals == 0 || equals + 1 == assignment.size()) {
    return Invalid(origin, ": write it as key.path=value");
  }
  // A value without quotes or brackets is taken literally and not parsed as YAML, so that a path or
  // a name may contain ": " or " #".
  const std::string text(assignment.substr(equals + 1));
  Setting value;
  if (text.find_first_of("[{\"'") == 0 || text == "null" || text == "~") {
    RH_ASSIGN(value, ParseSettings(text, origin, std::filesystem::current_path(), false));
  } else {
    if (ValidUtf8(text) != text) return Invalid(origin, ": this is not UTF-8");
    value.kind = Setting::Kind::kScalar;
    value.scalar = text;
    value.origin = origin;
    value.base = std::filesystem::current_path();
  }
  return Assign(root, assignment.substr(0, equals), std::move(value));
}

}  // namespace rankherd
