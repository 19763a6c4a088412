// This file groups a job's roles into gangs of worker processes.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "job/roles.h"

namespace rankherd {

inline bool IsColocated(const v1::JobSpec& job) { return job.placement() == "colocated"; }

inline bool IsAsynchronous(const v1::JobSpec& job) { return job.rollout().max_staleness() > 0; }
inline int RewardRanks(const v1::JobSpec& job) {
  return job.reward().empty() ? 0 : std::max(1, job.scheduling().reward_ranks());
}

// Returns the most tokens that one of the job's sequences has in the KV cache.
inline int64_t LongestSequence(const v1::JobSpec& job) {
  return int64_t{job.data().max_prompt_tokens()} + job.rollout().max_new_tokens() - 1;
}

// Returns the most tokens that a model reads in one of the job's sequences.
inline int64_t MostPositions(const v1::JobSpec& job) {
  return IsSupervised(job) ? job.data().max_prompt_tokens() : LongestSequence(job);
}

inline bool SavesCheckpoints(const v1::JobSpec& job) {
  return job.checkpoint().every() > 0 || job.checkpoint().has_interval();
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
  // Whether one of the roles is trained.
  bool holds_state = false;
};

// Returns the gangs of the built-in model roles. Colocated roles share one gang. The gangs under
// the job's `workers` key are not included.
inline std::vector<GangPlan> PlanGangs(const v1::JobSpec& job) {
  std::vector<GangPlan> gangs;
  for (const RoleSpec& role : ModelRoles(job)) {
    const Mesh& mesh = role.mesh;
    if (gangs.empty() || !IsColocated(job)) {
      gangs.push_back(
          {{}, mesh.ranks(), std::clamp(job.scheduling().ranks_together(), 1, mesh.ranks())});
    }
    gangs.back().roles.push_back(role.name);
    gangs.back().holds_state |= role.is_trained();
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
