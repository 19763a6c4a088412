// Which gangs a job needs, and which roles live in each.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct GangPlan {
  // The gang goes by the first. Actors are created in this order.
  std::vector<std::string> roles;
  int size = 0;
  // So many consecutive ranks must share a node. Tensor-parallel groups are such runs.
  int together = 1;
};

inline bool HasReference(const v1::JobSpec& job) { return job.grpo().kl_coef() > 0; }

inline std::vector<GangPlan> PlanGangs(const v1::JobSpec& job) {
  std::vector<GangPlan> gangs;
  const auto add = [&](const std::string& role, int size, int tp) {
    if (gangs.empty() || job.placement() != "colocated") {
      gangs.push_back(
          {{}, size, std::clamp(job.scheduling().ranks_together(), 1, std::max(size, 1))});
    }
    gangs.back().roles.push_back(role);
    gangs.back().together = std::lcm(gangs.back().together, std::max(tp, 1));
  };
  const auto add_model = [&](const std::string& role, const v1::JobSpec::Parallel& layout) {
    add(role, layout.dp() * layout.tp() * layout.cp() * layout.pp(), layout.tp());
  };
  add_model("policy", job.policy().parallel());
  if (HasReference(job)) add_model("reference", job.reference().parallel());
  const v1::JobSpec::RolloutParallel& rollout = job.rollout().parallel();
  add("rollout", rollout.dp() * rollout.tp(), rollout.tp());
  return gangs;
}

inline int TotalSlots(const v1::JobSpec& job) {
  int slots = 0;
  for (const GangPlan& gang : PlanGangs(job)) slots += gang.size;
  return slots;
}

}  // namespace rankherd
