// Which roles a job has, which gangs they need, and which roles live in each.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "rankherd/v1/job.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// Only a job with a driver of its own may lack one.
inline bool HasModel(const v1::JobSpec& job) { return !job.model().empty(); }
inline bool HasReference(const v1::JobSpec& job) { return job.grpo().kl_coef() > 0; }
inline bool IsColocated(const v1::JobSpec& job) { return job.placement() == "colocated"; }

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

// The policy, any reference, and the rollout.
inline std::vector<RolePlan> ModelRoles(const v1::JobSpec& job) {
  if (!HasModel(job)) return {};
  std::vector<RolePlan> roles = {{"policy", PolicyMesh(job)}};
  if (HasReference(job)) roles.push_back({"reference", ReferenceMesh(job)});
  roles.push_back({"rollout", RolloutMesh(job)});
  return roles;
}

// Whether the rollout computes with the policy's own memory, and so needs no sync.
inline bool RolloutSharesWeights(const v1::JobSpec& job) {
  return IsColocated(job) &&
         Partition::OfWeights(PolicyMesh(job)) == Partition::OfWeights(RolloutMesh(job));
}

struct GangPlan {
  // The gang goes by the first. Actors are created in this order.
  std::vector<std::string> roles;
  int size = 0;
  // So many consecutive ranks must share a node. Tensor-parallel groups are such runs.
  int together = 1;
  // With any multiple of so many ranks, each of its roles has a `dp` that suits it.
  int least_ranks = 1;
};

// Those of the built-in actors.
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
