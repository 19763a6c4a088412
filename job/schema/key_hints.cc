#include "job/schema/key_hints.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/text.h"
#include "job/schema/job_schema.h"
#include "re2/re2.h"
#include "yaml-cpp/yaml.h"

namespace rankherd {
namespace {

struct Synonym {
  std::string ours;
  // The end of the equivalent key in another framework.
  std::string theirs;
};

// Returns the synonyms in python/rankherd/_import/settings.yaml, with the longest endings first.
std::vector<Synonym> ReadSynonyms() {
  const std::map<std::string_view, std::string_view> files = {
#include "settings.inc"
  };
  // These words say too little without the name of their section.
  static constexpr LazyRE2 kVague = {"n|path|name|enable|enabled|kwargs|epochs|steps|r|dim|len"};
  std::vector<Synonym> synonyms;
  for (const auto& section : YAML::Load(std::string(files.begin()->second))) {
    for (const auto& row : section.second) {
      for (const char* framework : {"verl", "nemo", "trl", "also"}) {
        for (std::string_view key :
             absl::StrSplit(row.second[framework].as<std::string>(""), ' ', absl::SkipEmpty())) {
          for (bool is_whole = true;; is_whole = false) {
            const size_t dot = key.find('.');
            if (is_whole || !RE2::FullMatch(key, *kVague))
              synonyms.push_back({row.first.as<std::string>(), std::string(key)});
            if (dot == std::string_view::npos || framework == std::string_view("also")) break;
            key.remove_prefix(dot + 1);
          }
        }
      }
    }
  }
  std::ranges::stable_sort(synonyms, std::greater(), [](const Synonym& synonym) {
    return std::ranges::count(synonym.theirs, '.');
  });
  return synonyms;
}

bool EndsWithKey(std::string_view path, std::string_view ending) {
  return path == ending || path.ends_with(absl::StrCat(".", ending));
}

void ListKeys(const google::protobuf::Descriptor& section, const std::string& prefix,
              std::vector<std::string>& keys) {
  for (const google::protobuf::FieldDescriptor* field : KeysOf(section)) {
    const std::string key = keys.emplace_back(absl::StrCat(prefix, field->name()));
    if (field->message_type() != nullptr && field->message_type()->file() == section.file())
      ListKeys(*field->message_type(), key + (field->is_repeated() ? ".0." : "."), keys);
  }
}

// Returns whether `key` may be suggested for the unknown key `path`. In the sections listed here, a
// word such as `epsilon` or `batch_size` has a local meaning, so keys elsewhere are not suggested.
bool MayLeadTo(std::string_view path, std::string_view key) {
  // The keys of reward models and critics repeat those of the policy, which are the likelier ones.
  for (const std::string_view section : {"reward.", "critic."}) {
    const bool is_repeated = absl::StrContains(key, ".parallel") || key.ends_with(".offload") ||
                             key.ends_with(".micro_batch_tokens");
    if (is_repeated && key.starts_with(section) && !path.starts_with(section)) return false;
  }
  if (path.starts_with("critic.") && key.starts_with("optimizer.")) return key != "optimizer.lr";
  for (const std::string_view section :
       {"optimizer.", "validation.", "checkpoint.", "reference.", "log."}) {
    if (path.starts_with(section)) return key.starts_with(section) || key.starts_with("--");
  }
  // A nested `name` is unlikely to mean the name of the job or of a gang.
  return !path.ends_with(".name");
}

std::optional<std::string> SameKeyElsewhere(const Setting& entry, const std::string& path,
                                            const std::vector<std::string>& keys) {
  static const auto* const synonyms = new std::vector(ReadSynonyms());
  for (const auto& [ours, theirs] : *synonyms) {
    if (EndsWithKey(path, theirs) && MayLeadTo(path, ours)) return ours;
  }
  for (const Setting& child : entry.children) {
    if (child.key.empty()) continue;
    if (auto key = SameKeyElsewhere(child, absl::StrCat(path, ".", child.key), keys)) return key;
  }
  const auto found = std::ranges::find_if(keys, [&](const std::string& key) {
    return EndsWithKey(key, entry.key) && MayLeadTo(path, key);
  });
  return found == keys.end() ? std::nullopt : std::optional(*found);
}

}  // namespace

std::optional<std::string> KeyMeantBy(const Setting& entry, std::string_view parent) {
  std::vector<std::string> keys;
  ListKeys(*v1::JobSpec::descriptor(), "", keys);
  // `keys` lists only item 0 of each list, so the index in `parent` is replaced by 0.
  const std::string prefix = parent.empty() ? "" : absl::StrCat(parent, ".");
  const size_t index = prefix.find_first_of("0123456789");
  const std::string section = index == std::string::npos ? prefix : prefix.substr(0, index) + "0.";
  std::vector<std::string> siblings;
  std::optional<std::string> deeper;
  for (const std::string& key : keys) {
    if (!key.starts_with(section)) continue;
    const std::string name = key.substr(section.size());
    if (name.find('.') == std::string::npos) siblings.push_back(name);
    if (!deeper && EndsWithKey(name, entry.key)) deeper = prefix + name;
  }
  const auto misspelt = Nearest(absl::AsciiStrToLower(entry.key), siblings);
  // For a misspelt section, the spelling fix is preferred to hints about the keys inside it.
  if (misspelt && entry.kind == Setting::Kind::kMap) return prefix + *misspelt;
  if (deeper && !parent.empty()) return deeper;
  if (auto key = SameKeyElsewhere(entry, prefix + entry.key, keys)) return key;
  return misspelt ? std::optional(prefix + *misspelt) : std::nullopt;
}

}  // namespace rankherd
