#include "job/job_overrides.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

// An override of one of these keys applies to one command, and is not carried over on resume.
// The same holds for the `parallel` of a reward model or a frozen model.
constexpr std::array<std::string_view, 11> kPerCommandKeys = {"steps",
                                                              "epochs",
                                                              "time_limit",
                                                              "policy.parallel",
                                                              "critic.parallel",
                                                              "reference.parallel",
                                                              "rollout.parallel",
                                                              "resources",
                                                              "placement",
                                                              "device",
                                                              "scheduling"};

std::string_view KeyOf(std::string_view assignment) {
  return assignment.substr(0, assignment.find('='));
}

}  // namespace

bool IsWithin(std::string_view key, std::string_view section) {
  return key.starts_with(section) && (key.size() == section.size() || key[section.size()] == '.');
}

bool IsAssigned(std::string_view key, const std::vector<std::string>& assignments) {
  return std::ranges::any_of(
      assignments, [&](const std::string& assignment) { return IsWithin(key, KeyOf(assignment)); });
}

Overrides CarriedOver(const Overrides& earlier, const std::vector<std::string>& assignments) {
  Overrides carried = earlier;
  std::erase_if(carried, [&](const stored::Override& entry) {
    return IsAssigned(entry.key(), assignments) ||
           RE2::FullMatch(entry.key(), R"((reward|frozen)\.\d+\.parallel(\..*)?)") ||
           std::ranges::any_of(kPerCommandKeys,
                               [&](auto own) { return IsWithin(entry.key(), own); });
  });
  return carried;
}

absl::Status ApplyOverrides(Setting& root, const Overrides& carried,
                            const std::vector<std::string>& assignments) {
  const Setting file = root;
  for (const stored::Override& entry : carried) {
    const std::string origin =
        absl::StrCat("the run's earlier override '", entry.key(), "=", entry.value(), "'");
    RH_ASSIGN(Setting value, ParseSettings(entry.value(), origin, entry.directory(), false));
    RH_TRY(Assign(root, entry.key(), std::move(value)));
  }
  // A carried override of a whole section, such as `policy`, may contain per-command keys. Those
  // keys are reset to the job file's values.
  std::vector<std::string> keys(kPerCommandKeys.begin(), kPerCommandKeys.end());
  for (const char* list : {"reward", "frozen"}) {
    const Setting* entries = root.At(list);
    for (size_t i = 0; entries != nullptr && i < entries->children.size(); ++i) {
      if (root.At(absl::StrCat(list, ".", i, ".model")) != nullptr)
        keys.push_back(absl::StrCat(list, ".", i, ".parallel"));
    }
  }
  for (const std::string& key : keys) {
    const Setting* written = file.At(key);
    if (!carried.empty() && (written != nullptr || root.At(key) != nullptr))
      RH_TRY(Assign(root, key, written != nullptr ? *written : Setting()));
  }
  // `max_staleness` is carried over because it is part of the algorithm. It works only with
  // `placement: separate`, so that placement is restored too.
  const Setting* staleness = root.At("rollout.max_staleness");
  if (double steps = 0; !carried.empty() && staleness != nullptr &&
                        absl::SimpleAtod(staleness->scalar, &steps) && steps > 0)
    RH_TRY(ApplyOverride(root, "placement=separate"));
  for (const std::string& assignment : assignments) RH_TRY(ApplyOverride(root, assignment));
  return absl::OkStatus();
}

Overrides RecordOf(const Setting& root, Overrides carried,
                   const std::vector<std::string>& assignments) {
  for (const std::string& assignment : assignments) {
    std::erase_if(carried, [&](const stored::Override& entry) {
      return IsWithin(entry.key(), KeyOf(assignment));
    });
    stored::Override& entry = carried.emplace_back();
    entry.set_key(ValidUtf8(KeyOf(assignment)));
    entry.set_directory(ValidUtf8(std::filesystem::current_path().string()));
  }
  for (stored::Override& entry : carried) {
    const Setting* value = root.At(entry.key());
    entry.set_value(value != nullptr ? ToFlowYaml(*value) : "null");
  }
  return carried;
}

}  // namespace rankherd
