// Which gangs a job needs, and which roles live in each.
#pragma once

#include <string>
#include <vector>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct GangPlan {
  // The gang goes by the first. Actors are created in this order.
  std::vector<std::string> roles;
  int size = 0;
};

inline bool HasReference(const v1::JobSpec& job) { return job.grpo().kl_coef() > 0; }

inline std::vector<GangPlan> PlanGangs(const v1::JobSpec& job) {
  std::vector<GangPlan> gangs = {{{"policy"}, job.policy().parallel().dp()}};
  const auto add = [&](const std::string& role, int size) {
    if (job.placement() == "colocated") {
      gangs.front().roles.push_back(role);
    } else {
      gangs.push_back({{role}, size});
    }
  };
  if (HasReference(job)) add("reference", job.reference().parallel().dp());
  add("rollout", job.rollout().parallel().dp());
  return gangs;
}

inline int TotalSlots(const v1::JobSpec& job) {
  int slots = 0;
  for (const GangPlan& gang : PlanGangs(job)) slots += gang.size;
  return slots;
}

}  // namespace rankherd
