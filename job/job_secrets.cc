#include "job/job_secrets.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/os/process.h"
#include "common/redactor.h"
#include "common/status.h"
#include "common/text.h"
#include "common/variables.h"
#include "job/schema/free_form.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

using Kind = Setting::Kind;
using Secrets = std::map<std::string, std::string>;

absl::Status Forward(const std::string& variable, const Setting& setting, const std::string& key,
                     Secrets& secrets) {
  const char* value = std::getenv(variable.c_str());
  if (value != nullptr) secrets.emplace(variable, value);
  if (secrets.contains(variable)) return absl::OkStatus();
  return Invalid(setting.origin, ": ", key, " is to be forwarded, but ", variable,
                 " is not set here; set it, or give the value in an override");
}

// Replaces each secret within `setting` by ${env:NAME}. `key` is the setting's full dotted path.
// `name` is the last map key in that path, so a list's items share the list's name.
absl::Status ExtractArguments(Setting& setting, const std::string& key, const std::string& name,
                              Secrets& secrets) {
  for (size_t i = 0; i < setting.children.size(); ++i) {
    Setting& child = setting.children[i];
    const bool in_map = setting.kind == Kind::kMap;
    RH_TRY(ExtractArguments(child, absl::StrCat(key, ".", in_map ? child.key : absl::StrCat(i)),
                            in_map ? child.key : name, secrets));
  }
  if (setting.kind != Kind::kScalar) return absl::OkStatus();
  const std::vector<std::string> variables = VariablesIn(setting.scalar);
  for (const std::string& variable : variables) RH_TRY(Forward(variable, setting, key, secrets));
  // A secret is passed on as a string, which would change the type of a boolean or a number. So
  // these are never treated as secrets, except for a long integer, which could be an API key.
  static constexpr LazyRE2 kNoText = {
      R"((?i)true|false|yes|no|on|off|[-+]?(\d{1,7}|\d*\.\d*(e[-+]?\d+)?|\d+e[-+]?\d{1,3}))"};
  if (!variables.empty() || setting.scalar.empty() || !IsSecretArgument(name, setting.scalar) ||
      (!setting.quoted && RE2::FullMatch(setting.scalar, *kNoText)))
    return absl::OkStatus();
  std::string variable = "RANKHERD_" + absl::AsciiStrToUpper(key);
  std::ranges::replace_if(variable, [](char c) { return !absl::ascii_isalnum(c); }, '_');
  while (secrets.contains(variable)) variable += '_';
  secrets[variable] = std::exchange(setting.scalar, ReferenceTo(variable));
  return absl::OkStatus();
}

absl::Status ExtractVariables(Setting& env, Secrets& secrets) {
  for (Setting& variable : env.children) {
    if (variable.kind == Kind::kNull) {
      RH_TRY(Forward(variable.key, variable, "env." + variable.key, secrets));
      continue;
    }
    const std::vector<std::string> others = VariablesIn(variable.scalar);
    for (const std::string& other : others)
      RH_TRY(Forward(other, variable, "env." + variable.key, secrets));
    if (variable.kind != Kind::kScalar ||
        (others.empty() && !IsSecretVariable(variable.key, variable.scalar)))
      continue;
    secrets[variable.key] = WithVariables(std::exchange(variable.scalar, ""),
                                          [&](const std::string& other) { return secrets[other]; });
    variable.kind = Kind::kNull;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Secrets> ExtractSecrets(Setting& root) {
  Secrets secrets;
  if (Setting* env = root.At("env"); env != nullptr && env->kind == Kind::kMap)
    RH_TRY(ExtractVariables(*env, secrets));
  // `reward` may be a single map instead of a list, so both forms are searched.
  std::vector<std::string> keys = {"arguments", "log.wandb", "reward.kwargs"};
  for (int i = 0; root.At(absl::StrCat("reward.", i)) != nullptr; ++i)
    keys.push_back(absl::StrCat("reward.", i, ".kwargs"));
  for (const std::string& key : keys) {
    if (Setting* map = root.At(key)) RH_TRY(ExtractArguments(*map, key, "", secrets));
  }
  return secrets;
}

std::map<std::string, std::string> SettingsToShow(const std::string& yaml) {
  constexpr size_t kMaxShownSettingBytes = 300;
  std::map<std::string, std::string> shown;
  const absl::StatusOr<Setting> root = ParseSettings(yaml, "", {});
  if (!root.ok() || root->kind != Setting::Kind::kMap) return shown;
  for (const auto& [key, flow] : Flatten(*root)) {
    const Setting* setting = root->At(key);
    const bool is_scalar = setting != nullptr && setting->kind == Setting::Kind::kScalar;
    const std::string& value = is_scalar ? setting->scalar : flow;
    // An earlier release may have stored a secret in a run's job.yaml.
    const std::string name = key.substr(key.rfind('.') + 1);
    if (!(key.starts_with("env.") ? IsSecretVariable(name, value) : IsSecretArgument(name, value)))
      shown[key] = Clipped(value, kMaxShownSettingBytes);
  }
  return shown;
}

Secrets SecretsOfThisProcess(const v1::JobSpec& job) {
  std::vector<std::string> names = VariablesIn(ToJson(job));
  for (const auto& [name, value] : job.env().fields()) {
    if (value.has_null_value()) names.push_back(name);
  }
  Secrets secrets = InheritedSecrets();
  for (const std::string& name : names) secrets[name] = GetEnv(name.c_str()).value_or("");
  return secrets;
}

}  // namespace rankherd
