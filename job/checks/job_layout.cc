#include "job/checks/job_layout.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "common/text.h"
#include "job/gangs.h"

namespace rankherd {
namespace {

constexpr int64_t kMaxRanks = 16384;

absl::Status CheckRanks(const BoundJob& job, const std::string& role, int64_t dp,
                        int64_t per_batch) {
  if (dp * per_batch <= kMaxRanks) return absl::OkStatus();
  return job.InvalidKey(role + ".parallel", "makes ", dp * per_batch, " ranks, and the most is ",
                        kMaxRanks);
}

// Returns the `dp` that gives a colocated role as many ranks as the policy. `given` is the `dp`
// that the user set, or 0 if it is unset.
absl::StatusOr<int> ColocatedDp(const BoundJob& job, const std::string& role, int given,
                                int per_batch) {
  const int ranks = PolicyMesh(job.spec).ranks();
  const std::string shared =
      absl::StrCat(", but colocated roles share the policy's ", Count(ranks, "worker"), "; ");
  if (ranks % per_batch != 0) {
    return job.InvalidKey(role + ".parallel",
                          role == "rollout" ? "has tp " : "has tp x cp x pp = ", per_batch, shared,
                          "make that a divisor, such as ", std::gcd(ranks, per_batch),
                          ", or use `placement: separate`");
  }
  if (given != 0 && given != ranks / per_batch) {
    return job.InvalidKey(role + ".parallel.dp", "is ", given, shared, "make it ",
                          ranks / per_batch, ", leave it unset, or use `placement: separate`");
  }
  return ranks / per_batch;
}

// Returns the largest policy `dp` that fits in the job's `resources`, for `dp: auto`. If the
// rollout has its own gang, its `dp` must already be set.
absl::StatusOr<int> DpThatFillsResources(const BoundJob& job) {
  const v1::JobSpec& spec = job.spec;
  if (!spec.has_resources())
    return job.InvalidKey("policy.parallel.dp", "is auto, which needs `resources`");
  const Mesh policy = PolicyMesh(spec);
  const int on_each_node = spec.resources().slots_per_node() / policy.tp * policy.tp;
  int slots = spec.resources().nodes() * on_each_node;
  for (const v1::JobSpec::Workers& workers : spec.workers()) slots -= workers.slots();
  if (!IsColocated(spec)) {
    slots -= RolloutMesh(spec).ranks();
    // A role without a `dp` of its own gets as many ranks as the policy.
    int sharers = 0;
    for (const RoleSpec& role : ModelRoles(spec)) {
      if (role.kind == RoleSpec::Kind::kRollout) continue;
      slots -= role.mesh.ranks();
      sharers += role.mesh.dp == 0 ? 1 : 0;
    }
    slots /= sharers;
  }
  if (on_each_node == 0) {
    return job.InvalidKey("policy.parallel.tp", "is ", policy.tp,
                          ", which does not fit in a node; try policy.parallel.tp=",
                          std::gcd(policy.tp, spec.resources().slots_per_node()));
  }
  if (const int dp = slots / policy.ranks_per_batch(); dp >= policy.least_dp())
    return dp - dp % policy.least_dp();
  if (slots >= policy.ranks_per_batch()) {
    return job.InvalidKey("resources", "leaves too few slots for the policy's ep ", policy.ep,
                          " in each of ", Count(policy.pp, "stage"));
  }
  if (policy.ranks_per_batch() == 1)
    return job.InvalidKey("resources", "leaves no slot for the policy");
  return job.InvalidKey("resources", "leaves too few slots for the policy's tp ", policy.tp,
                        " x cp ", policy.cp, policy.pp > 1 ? absl::StrCat(" x pp ", policy.pp) : "",
                        ", with each tp group on one node");
}

// Returns the roles whose `dp` may follow from the policy's, apart from the rollout.
std::vector<RoleSpec> Followers(const v1::JobSpec& spec) {
  std::vector<RoleSpec> roles = ModelRoles(spec);
  std::erase_if(roles, [](const RoleSpec& role) {
    return role.kind == RoleSpec::Kind::kPolicy || role.kind == RoleSpec::Kind::kRollout;
  });
  return roles;
}

template <class Keys>
void InheritTokenBudget(const v1::JobSpec::Policy& policy, Keys& keys) {
  if (policy.has_micro_batch_tokens() && !keys.has_micro_batch_tokens())
    keys.set_micro_batch_tokens(policy.micro_batch_tokens());
}

// Fills in the keys of the reference or the critic. Another model has other layers and experts.
template <class Keys>
void DefaultToPolicy(const v1::JobSpec::Policy& policy, Keys& keys, bool same_model) {
  InheritTokenBudget(policy, keys);
  if (keys.has_parallel()) return;
  *keys.mutable_parallel() = policy.parallel();
  if (same_model) return;
  keys.mutable_parallel()->clear_stage_layers();
  keys.mutable_parallel()->set_ep(1);
}

template <class Keys>
void DefaultToDataParallel(const v1::JobSpec::Policy& policy, Keys& keys) {
  InheritTokenBudget(policy, keys);
  if (keys.has_parallel()) return;
  v1::JobSpec::Parallel& parallel = *keys.mutable_parallel();
  parallel.set_dp(1);
  parallel.set_tp(1);
  parallel.set_cp(1);
  parallel.set_pp(1);
  parallel.set_ep(1);
  parallel.set_zero(policy.parallel().zero());
}

// Reward models and frozen models are data-parallel by default, which suits a model of any shape.
void DefaultListedModels(v1::JobSpec& spec) {
  for (v1::JobSpec::Frozen& frozen : *spec.mutable_frozen())
    DefaultToDataParallel(spec.policy(), frozen);
  for (v1::JobSpec::Reward& reward : *spec.mutable_reward()) {
    if (reward.has_model()) DefaultToDataParallel(spec.policy(), reward);
  }
}

absl::Status ResolveDp(BoundJob& job, const RoleSpec& role) {
  v1::JobSpec::Parallel& parallel = ParallelOf(role, job.spec);
  const int per_batch = role.mesh.ranks_per_batch();
  if (IsColocated(job.spec)) {
    const int given = job.origins.contains(role.key + ".parallel.dp") ? parallel.dp() : 0;
    RH_ASSIGN(const int dp, ColocatedDp(job, role.key, given, per_batch));
    parallel.set_dp(dp);
  } else if (!parallel.has_dp()) {
    const int least = role.mesh.least_dp();
    parallel.set_dp(std::max(1, PolicyMesh(job.spec).ranks() / per_batch / least) * least);
  }
  return absl::OkStatus();
}

absl::Status CheckStagesAndExperts(const BoundJob& job, const RoleSpec& role) {
  const Mesh& mesh = role.mesh;
  const std::string key = role.key + ".parallel.";
  if (mesh.stage_ranks() % mesh.ep != 0) {
    int divisor = mesh.ep;
    while (mesh.stage_ranks() % divisor != 0) --divisor;
    return job.InvalidKey(key + "ep", "is ", mesh.ep,
                          ", and must divide dp x cp x tp = ", mesh.stage_ranks(), "; try ", key,
                          "ep=", divisor);
  }
  const std::vector<int>& layers = mesh.stage_layers;
  if (!layers.empty() && std::ssize(layers) != mesh.pp) {
    return job.InvalidKey(key + "stage_layers", "has ", Count(std::ssize(layers), "count"),
                          ", and pp is ", mesh.pp, "; give one for each stage, or null");
  }
  if (layers.size() > 2 && std::count(layers.begin() + 1, layers.end() - 1, 0) > 0)
    return job.InvalidKey(key + "stage_layers", "may have 0 only for the first and the last stage");
  return absl::OkStatus();
}

}  // namespace

void OpenLayout(BoundJob& job) {
  v1::JobSpec& spec = job.spec;
  if (HasModel(spec) && spec.has_resources() && !job.origins.contains("policy.parallel.dp")) {
    // If the resources are too small for any `dp`, it stays 1 and the job gets a warning.
    BoundJob filled = job;
    filled.spec.mutable_policy()->mutable_parallel()->clear_dp();
    if (ResolveLayout(filled).ok()) spec.mutable_policy()->mutable_parallel()->clear_dp();
  }
  const auto is_overridden = [&](const std::string& key) {
    return job.origins.contains(key) && !job.origins.at(key).starts_with(job.origins.at(""));
  };
  // A colocated role's `dp` in the job file was chosen to match the policy in that file. If an
  // override resizes the policy, that `dp` is derived again.
  constexpr std::array kSizes = {"policy.parallel", "policy.parallel.dp", "policy.parallel.tp",
                                 "policy.parallel.cp", "policy.parallel.pp"};
  if (!IsColocated(spec) || std::ranges::none_of(kSizes, is_overridden)) return;
  if (spec.rollout().has_parallel() && !is_overridden("rollout.parallel.dp"))
    spec.mutable_rollout()->mutable_parallel()->clear_dp();
  for (const RoleSpec& role : Followers(spec)) {
    if (role.mesh.dp > 0 && !is_overridden(role.key + ".parallel.dp"))
      ParallelOf(role, spec).clear_dp();
  }
}

v1::JobSpec WithOpenLayout(v1::JobSpec resolved, const v1::JobSpec& written) {
  *resolved.mutable_reference() = written.reference();
  *resolved.mutable_critic() = written.critic();
  *resolved.mutable_reward() = written.reward();
  *resolved.mutable_frozen() = written.frozen();
  if (!written.policy().parallel().has_dp())
    resolved.mutable_policy()->mutable_parallel()->clear_dp();
  if (!written.rollout().parallel().has_dp())
    resolved.mutable_rollout()->mutable_parallel()->clear_dp();
  for (const RoleSpec& role : Followers(resolved)) {
    if (IsColocated(resolved) && role.mesh.dp > 0) ParallelOf(role, resolved).clear_dp();
  }
  return resolved;
}

absl::Status ResolveLayout(BoundJob& job) {
  v1::JobSpec& spec = job.spec;
  if (!spec.rollout().has_parallel()) spec.mutable_rollout()->mutable_parallel()->set_tp(1);
  v1::JobSpec::RolloutParallel& rollout = *spec.mutable_rollout()->mutable_parallel();
  v1::JobSpec::Parallel& policy = *spec.mutable_policy()->mutable_parallel();
  if (!rollout.has_dp() && !IsColocated(spec)) rollout.set_dp(1);
  DefaultListedModels(spec);
  for (const RoleSpec& role : ModelRoles(spec))
    RH_TRY(CheckRanks(job, role.key, role.mesh.dp, role.mesh.ranks_per_batch()));

  if (!policy.has_dp()) {
    RH_ASSIGN(const int dp, DpThatFillsResources(job));
    RH_TRY(CheckRanks(job, "policy", dp, Mesh::Of(policy).ranks_per_batch()));
    policy.set_dp(dp);
  }
  if (IsColocated(spec)) {
    RH_ASSIGN(const int dp, ColocatedDp(job, "rollout", rollout.dp(), rollout.tp()));
    rollout.set_dp(dp);
  }
  DefaultToPolicy(spec.policy(), *spec.mutable_reference(), /*same_model=*/true);
  if (HasCritic(spec))
    DefaultToPolicy(spec.policy(), *spec.mutable_critic(), !spec.critic().has_model());
  for (const RoleSpec& role : Followers(spec)) RH_TRY(ResolveDp(job, role));
  for (const RoleSpec& role : ModelRoles(spec)) RH_TRY(CheckStagesAndExperts(job, role));
  return absl::OkStatus();
}

}  // namespace rankherd
