#include "training/data/pinned_models.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"

namespace rankherd {

PinnedModels::PinnedModels(const fs::path& job_folder, const v1::JobSpec& spec,
                           const std::string& node)
    : policy_(job_folder, "model", node) {
  for (const RoleSpec& role : ModelRoles(spec)) {
    if (!role.model.empty())
      others_.try_emplace(role.name, job_folder / role.name, role.key + ".model", node);
  }
}

std::map<std::string, std::string> PinnedModels::Downloaded() const {
  std::map<std::string, std::string> folders = {{"policy", policy_.Downloaded()}};
  for (const auto& [role, model] : others_) folders[role] = model.Downloaded();
  return folders;
}

absl::Status PinnedModels::UseSources(v1::JobSpec& spec) const {
  RH_ASSIGN(*spec.mutable_model(), policy_.Source(spec.model()));
  for (const RoleSpec& role : ModelRoles(spec)) {
    if (role.model.empty()) continue;
    RH_ASSIGN(const std::string source, others_.at(role.name).Source(role.model));
    SetModelOf(role, source, spec);
  }
  return absl::OkStatus();
}

void PinnedModels::UseAdapter(v1::JobSpec& spec) const {
  if (const std::string& adapter = spec.policy().lora().adapter(); !adapter.empty())
    spec.mutable_policy()->mutable_lora()->set_adapter(policy_.AdapterSource(adapter));
}

absl::StatusOr<Identity> PinnedModels::Pin(const v1::JobSpec& spec, const JobInputs& inputs) {
  RH_ASSIGN(Identity identity, policy_.Pin(spec, inputs));
  for (const RoleSpec& role : ModelRoles(spec)) {
    if (role.kind == RoleSpec::Kind::kCritic)
      identity["critic.model"] = role.model.empty() ? "null" : "a model of its own";
    if (role.model.empty()) continue;
    RH_ASSIGN(const Identity own, others_.at(role.name).PinRole(role.name, inputs));
    if (!role.is_trained()) continue;
    for (const auto& [name, value] : own) {
      if (absl::StrContains(name, "the model"))
        identity[absl::StrReplaceAll(name, {{"the model", "the " + role.name}})] = value;
    }
  }
  return identity;
}

RoleSources PinnedModels::ForWorkers(const v1::JobSpec& spec, const JobInputs& inputs) const {
  RoleSources sources;
  for (const RoleSpec& role : ModelRoles(spec)) {
    sources[role.name] = role.model.empty()
                             ? policy_.ForWorkers(inputs.model())
                             : others_.at(role.name).ForWorkers(inputs.model(role.name));
  }
  return sources;
}

}  // namespace rankherd
