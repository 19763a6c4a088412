#include "job/estimate/memory_estimate.h"

#include <algorithm>

#include "batch/work_sizes.h"
#include "job/estimate/role_memory.h"
#include "job/gangs.h"

namespace rankherd {
namespace {

// What the roles of a gang have on the device during the phases of other roles, if they are
// offloaded. Offloaded state counts as device memory only in the phases that load it.
struct Fetched {
  double policy_weights = 0;
  // PPO applies no gradient before it has both.
  double critic_gradients = 0;
};

void AddTrained(const v1::JobSpec& job, const RoleSpec& role, const RoleMemory& memory,
                const Fetched& fetched, GangMemory& gang) {
  if (role.offload) {
    gang.host_bytes += memory.Offloaded();
  } else {
    gang.held.push_back({role.name + " weights", memory.Weights(), role.key});
    gang.held.push_back({role.name + " gradients", memory.Gradients(), role.key});
    gang.held.push_back({role.name + " optimizer", memory.Optimizer(), role.key});
  }
  gang.shard_bytes += memory.Snapshot();
  if (SavesCheckpoints(job)) gang.host_bytes += memory.Snapshot();
  const double train = memory.Train() + (role.offload ? memory.Weights() + memory.Gradients() : 0);
  if (role.kind == RoleSpec::Kind::kCritic)
    return gang.working.push_back({role.name, train, role.key});
  if (HasKlTerm(job) && !HasReference(job))
    gang.working.push_back({"reference", fetched.policy_weights + memory.Forward(), role.key});
  gang.working.push_back({"train", train + fetched.critic_gradients, role.key});
  if (!IsColocated(job))
    gang.working.push_back({"sync", fetched.policy_weights + kBucketBytes, role.key});
}

void AddFrozen(const RoleSpec& role, const RoleMemory& memory, GangMemory& gang) {
  const double offloaded = role.offload ? memory.Weights() : 0;
  if (!role.offload) gang.held.push_back({role.name + " weights", memory.Weights(), role.key});
  gang.host_bytes += offloaded;
  gang.working.insert(gang.working.begin(), {role.name, offloaded + memory.Forward(), role.key});
}

void AddRollout(const v1::JobSpec& job, const RoleMemory& memory, const Fetched& fetched,
                GangMemory& gang) {
  const bool syncs = !RolloutSharesWeights(job);
  if (syncs) gang.held.push_back({"rollout weights", memory.Weights(), "rollout"});
  if (memory.Graphs() > 0) gang.held.push_back({"CUDA graphs", memory.Graphs(), "rollout"});
  gang.working.insert(
      gang.working.begin(),
      {"generate", memory.Generate() + (syncs ? 0 : fetched.policy_weights), "rollout"});
  // With asynchronous training, new weights arrive while the KV cache is in use.
  const double beside = IsAsynchronous(job) ? memory.KvCache() : fetched.policy_weights;
  gang.working.push_back({"sync", syncs ? memory.Sync() + beside : 0, "rollout"});
}

GangMemory MemoryOfRank(const v1::JobSpec& job, const std::vector<RoleSpec>& roles,
                        const RoleConfigs& configs, int rank, SlotKind slot) {
  const auto memory_of = [&](const RoleSpec& role) {
    return RoleMemory(job, configs.at(role.name), role, rank, slot);
  };
  Fetched fetched;
  for (const RoleSpec& role : roles) {
    if (!role.offload) continue;
    if (role.kind == RoleSpec::Kind::kPolicy) fetched.policy_weights = memory_of(role).Weights();
    if (role.kind == RoleSpec::Kind::kCritic)
      fetched.critic_gradients = memory_of(role).Gradients();
  }
  GangMemory gang;
  gang.fullest_rank = rank;
  for (const RoleSpec& role : roles) {
    if (role.is_trained()) {
      AddTrained(job, role, memory_of(role), fetched, gang);
    } else if (role.kind == RoleSpec::Kind::kRollout) {
      AddRollout(job, memory_of(role), fetched, gang);
    } else {
      AddFrozen(role, memory_of(role), gang);
    }
  }
  return gang;
}

// In supervised fine-tuning, a row is one sample, and nearly all of its tokens may be targets.
v1::JobSpec WithRowsAsSamples(v1::JobSpec job) {
  if (!IsSupervised(job)) return job;
  job.mutable_grpo()->set_samples_per_prompt(1);
  job.mutable_grpo()->clear_mini_batch_prompts();
  job.mutable_rollout()->set_max_new_tokens(job.data().max_prompt_tokens());
  job.mutable_data()->set_max_prompt_tokens(1);
  return job;
}

}  // namespace

double GangMemory::held_bytes() const {
  double bytes = 0;
  for (const MemoryPart& part : held) bytes += part.bytes;
  return bytes;
}

double GangMemory::peak_bytes() const {
  return held_bytes() + std::ranges::max(working, {}, &MemoryPart::bytes).bytes;
}

std::vector<GangMemory> EstimateMemory(const v1::JobSpec& spec, const RoleConfigs& configs,
                                       SlotKind slot) {
  const v1::JobSpec job = WithRowsAsSamples(spec);
  const std::vector<RoleSpec> roles = ModelRoles(job);
  std::vector<GangMemory> gangs;
  for (const GangPlan& plan : PlanGangs(job)) {
    std::vector<RoleSpec> own = roles;
    std::erase_if(
        own, [&](const RoleSpec& role) { return std::ranges::count(plan.roles, role.name) == 0; });
    // Memory changes only at a rank where some role's pipeline stage begins, so only those ranks
    // are estimated.
    std::vector<GangMemory> by_stage;
    for (int rank = 0; rank < plan.size; ++rank) {
      if (std::ranges::none_of(
              own, [&](const RoleSpec& role) { return rank % role.mesh.stage_ranks() == 0; }))
        continue;
      by_stage.push_back(MemoryOfRank(job, own, configs, rank, slot));
    }
    gangs.push_back(std::ranges::max(by_stage, {}, &GangMemory::peak_bytes));
    if (by_stage.size() == 1) gangs.back().fullest_rank.reset();
  }
  return gangs;
}

}  // namespace rankherd
