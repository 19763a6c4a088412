// This file derives a job's roles from its spec, and groups them into gangs of worker processes.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "rankherd/v1/job.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// Only a job with a custom driver may have no model.
inline bool HasModel(const v1::JobSpec& job) { return !job.model().empty(); }
inline bool IsSupervised(const v1::JobSpec& job) { return job.algorithm() == "sft"; }
inline bool HasRollout(const v1::JobSpec& job) { return !IsSupervised(job); }
inline bool HasKlTerm(const v1::JobSpec& job) {
  return !IsSupervised(job) && job.grpo().kl_coef() > 0;
}
// With LoRA, the policy without its adapters serves as the reference, which then needs no role.
inline bool HasReference(const v1::JobSpec& job) {
  return HasKlTerm(job) && !job.policy().has_lora();
}
inline bool IsColocated(const v1::JobSpec& job) { return job.placement() == "colocated"; }

inline bool IsAsynchronous(const v1::JobSpec& job) { return job.rollout().max_staleness() > 0; }
inline int RewardRanks(const v1::JobSpec& job) {
  return job.reward().empty() ? 0 : std::max(1, job.scheduling().reward_ranks());
}

// Returns the most tokens that one of the job's sequences has in the KV cache.
inline int64_t LongestSequence(const v1::JobSpec& job) {
  return int64_t{job.data().max_prompt_tokens()} + job.rollout().max_new_tokens() - 1;
}

inline bool SavesCheckpoints(const v1::JobSpec& job) {
  return job.checkpoint().every() > 0 || job.checkpoint().has_interval();
}

inline Mesh PolicyMesh(const v1::JobSpec& job) { return Mesh::Of(job.policy().parallel()); }
inline Mesh ReferenceMesh(const v1::JobSpec& job) { return Mesh::Of(job.reference().parallel()); }
inline Mesh RolloutMesh(const v1::JobSpec& job) {
  const v1::JobSpec::RolloutParallel& parallel = job.rollout().parallel();
  return {.dp = parallel.dp(), .tp = parallel.tp(), .zero = parallel.zero()};
}

struct RolePlan {
  std::string name;
  Mesh mesh;
};

// Returns the roles that hold a model: the policy, and any reference and rollout.
inline std::vector<RolePlan> ModelRoles(const v1::JobSpec& job) {
  if (!HasModel(job)) return {};
  std::vector<RolePlan> roles = {{"policy", PolicyMesh(job)}};
  if (HasReference(job)) roles.push_back({"reference", ReferenceMesh(job)});
  if (HasRollout(job)) roles.push_back({"rollout", RolloutMesh(job)});
  return roles;
}

// Returns whether the rollout reads the policy's weights in place, and so needs no weight sync.
inline bool RolloutSharesWeights(const v1::JobSpec& job) {
  return HasRollout(job) && IsColocated(job) &&
         Partition::OfWeights(PolicyMesh(job)) == Partition::OfWeights(RolloutMesh(job));
}

struct GangPlan {
  // The roles that run in this gang, in the order in which their actors are created. The gang is
  // named after the first role.
  std::vector<std::string> roles;
  int size = 0;
  // Each group of `together` consecutive ranks must be on one node. No tensor-parallel group
  // crosses the boundary of such a group.
  int together = 1;
  // If the gang's size is a multiple of `least_ranks`, each of its roles has a valid `dp`.
  int least_ranks = 1;
};

// Returns the gangs of the built-in model roles. Colocated roles share one gang. The gangs under
// the job's `workers` key are not included.
inline std::vector<GangPlan> PlanGangs(const v1::JobSpec& job) {
  std::vector<GangPlan> gangs;
  for (const auto& [role, mesh] : ModelRoles(job)) {
    if (gangs.empty() || !IsColocated(job)) {
      gangs.push_back(
          {{}, mesh.ranks(), std::clamp(job.scheduling().ranks_together(), 1, mesh.ranks())});
    }
    gangs.back().roles.push_back(role);
    gangs.back().together = std::lcm(gangs.back().together, mesh.tp);
    gangs.back().least_ranks =
        std::lcm(gangs.back().least_ranks, mesh.least_dp() * mesh.ranks_per_batch());
  }
  return gangs;
}

inline int TotalSlots(const v1::JobSpec& job) {
  int slots = 0;
  for (const GangPlan& gang : PlanGangs(job)) slots += gang.size;
  for (const v1::JobSpec::Workers& workers : job.workers()) slots += workers.slots();
  return slots;
}

}  // namespace rankherd
