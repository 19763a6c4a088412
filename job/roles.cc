#include "job/roles.h"

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

RoleSpec PolicyOf(const v1::JobSpec& job) {
  const v1::JobSpec::Policy& keys = job.policy();
  RoleSpec policy = {.kind = RoleSpec::Kind::kPolicy,
                     .name = "policy",
                     .key = "policy",
                     .mesh = PolicyMesh(job),
                     .micro_batch_tokens = keys.micro_batch_tokens(),
                     .offload = keys.offload()};
  policy.parts.set_freeze_vision(keys.freeze_vision());
  if (!keys.has_lora()) return policy;
  policy.parts.mutable_lora()->set_rank(keys.lora().rank());
  policy.parts.mutable_lora()->set_alpha(keys.lora().alpha());
  *policy.parts.mutable_lora()->mutable_targets() = keys.lora().targets();
  return policy;
}

RoleSpec CriticOf(const v1::JobSpec& job) {
  RoleSpec critic = {.kind = RoleSpec::Kind::kCritic,
                     .name = "critic",
                     .key = "critic",
                     .mesh = Mesh::Of(job.critic().parallel()),
                     .model = job.critic().model(),
                     .head = Head::kValue,
                     .micro_batch_tokens = job.critic().micro_batch_tokens(),
                     .offload = job.policy().offload()};
  critic.parts.set_freeze_vision(job.policy().freeze_vision());
  return critic;
}

}  // namespace

std::vector<RoleSpec> ModelRoles(const v1::JobSpec& job) {
  if (!HasModel(job)) return {};
  std::vector<RoleSpec> roles = {PolicyOf(job)};
  if (HasCritic(job)) roles.push_back(CriticOf(job));
  if (HasReference(job)) {
    roles.push_back({.kind = RoleSpec::Kind::kReference,
                     .name = "reference",
                     .key = "reference",
                     .mesh = Mesh::Of(job.reference().parallel()),
                     .micro_batch_tokens = job.reference().micro_batch_tokens(),
                     .offload = job.reference().offload()});
  }
  for (int index = 0; index < job.frozen_size(); ++index) {
    const v1::JobSpec::Frozen& frozen = job.frozen(index);
    roles.push_back({.kind = RoleSpec::Kind::kFrozen,
                     .name = frozen.name(),
                     .key = absl::StrCat("frozen.", index),
                     .mesh = Mesh::Of(frozen.parallel()),
                     .model = frozen.model(),
                     .micro_batch_tokens = frozen.micro_batch_tokens(),
                     .offload = frozen.offload(),
                     .entry = index});
  }
  for (int index = 0, count = 0; index < job.reward_size(); ++index) {
    const v1::JobSpec::Reward& reward = job.reward(index);
    if (!reward.has_model()) continue;
    roles.push_back({.kind = RoleSpec::Kind::kRewardModel,
                     .name = ++count == 1 ? "reward_model" : absl::StrCat("reward_model_", count),
                     .key = absl::StrCat("reward.", index),
                     .mesh = Mesh::Of(reward.parallel()),
                     .model = reward.model(),
                     .head = Head::kScore,
                     .micro_batch_tokens = reward.micro_batch_tokens(),
                     .offload = reward.offload(),
                     .entry = index});
  }
  if (HasRollout(job)) {
    roles.push_back({.kind = RoleSpec::Kind::kRollout,
                     .name = "rollout",
                     .key = "rollout",
                     .mesh = RolloutMesh(job),
                     .parts = roles.front().parts});
  }
  return roles;
}

v1::JobSpec::Parallel& ParallelOf(const RoleSpec& role, v1::JobSpec& job) {
  if (role.kind == RoleSpec::Kind::kCritic) return *job.mutable_critic()->mutable_parallel();
  if (role.kind == RoleSpec::Kind::kReference) return *job.mutable_reference()->mutable_parallel();
  if (role.kind == RoleSpec::Kind::kFrozen)
    return *job.mutable_frozen(role.entry)->mutable_parallel();
  if (role.kind == RoleSpec::Kind::kRewardModel)
    return *job.mutable_reward(role.entry)->mutable_parallel();
  return *job.mutable_policy()->mutable_parallel();
}

void SetModelOf(const RoleSpec& role, const std::string& model, v1::JobSpec& job) {
  if (role.kind == RoleSpec::Kind::kCritic) {
    job.mutable_critic()->set_model(model);
  } else if (role.kind == RoleSpec::Kind::kFrozen) {
    job.mutable_frozen(role.entry)->set_model(model);
  } else {
    job.mutable_reward(role.entry)->set_model(model);
  }
}

}  // namespace rankherd
