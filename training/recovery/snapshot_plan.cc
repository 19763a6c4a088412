#include "training/recovery/snapshot_plan.h"

#include <algorithm>
#include <set>

#include "common/os/memory_limit.h"
#include "common/text.h"
#include "job/estimate/memory_estimate.h"
#include "job/gangs.h"

namespace rankherd {
namespace {

// The rest of a node's available memory is left to what is not estimated, such as the rewards.
constexpr double kUsableShareOfHost = 0.9;

struct Need {
  double snapshots = 0;
  // What the workers have yet to allocate on the host.
  double other = 0;
};

}  // namespace

std::string LackOfRoom(const SnapshotPlan& plan, const v1::JobSpec& spec,
                       const RoleConfigs& configs, bool on_gpu) {
  const std::vector<GangPlan> gangs = PlanGangs(spec);
  const std::vector<GangMemory> memory =
      EstimateMemory(spec, configs, {on_gpu, static_cast<double>(HostMemoryLimit())});
  std::vector<Need> needs(plan.catalog.where.current_nodes());
  for (size_t gang = 0; gang < gangs.size(); ++gang) {
    const GangMemory& rank_needs = memory[gang];
    const double working = on_gpu ? 0 : rank_needs.peak_bytes() - rank_needs.held_bytes();
    for (int rank = 0; rank < gangs[gang].size; ++rank) {
      const int agent = plan.AgentOf(gangs[gang].roles.front(), rank);
      needs[agent].other += working + (SavesCheckpoints(spec) ? rank_needs.shard_bytes : 0);
      for (const int holder : std::set{agent, plan.BuddyOf(agent)})
        needs[holder].snapshots += kSnapshotGenerations * rank_needs.shard_bytes;
    }
  }
  for (int agent = 0; agent < std::ssize(needs); ++agent) {
    const wire::ShardList& list = plan.catalog.lists[agent];
    const auto held = static_cast<double>(list.held_bytes());
    const double room = held + kUsableShareOfHost * static_cast<double>(list.available_bytes()) -
                        needs[agent].other;
    if (needs[agent].snapshots <= std::max(held, room)) continue;
    return absl::StrCat("they need ", Bytes(needs[agent].snapshots), " of host memory on node ",
                        plan.catalog.where.agents(agent).node(), ", which can spare ",
                        Bytes(std::max(room, 0.0)));
  }
  return "";
}

}  // namespace rankherd
