// This file lets a job's secrets survive a restart of the controller without being written to disk.
// A few agents hold copies in memory, and send them back when they reconnect.
#include <algorithm>
#include <ranges>

#include "common/status.h"
#include "common/text.h"
#include "controller/core/transition.h"

namespace rankherd {
namespace {

constexpr size_t kKeepersOfPendingJobs = 3;

}  // namespace

void ReplicateSecrets(Transition& transition) {
  ClusterState& state = transition.state;
  std::set<JobNumber> pending;
  std::map<std::string, std::set<JobNumber>> running_by_home;
  for (const auto& [number, job] : state.jobs) {
    if (job.secrets.empty()) continue;
    (job.state == JobState::kPending ? pending : running_by_home[job.placement.home_node])
        .insert(number);
  }
  size_t keepers = 0;
  for (auto& [name, node] : state.nodes) {
    if (node.lost || node.silent) continue;
    std::set<JobNumber> wanted;
    if (keepers++ < kKeepersOfPendingJobs) wanted = pending;
    if (const auto own = running_by_home.find(name); own != running_by_home.end())
      wanted.merge(own->second);
    if (wanted == node.holds_secrets_of) continue;
    wire::AgentCommand command;
    auto& kept = *command.mutable_keep()->mutable_jobs();
    for (const JobNumber number : wanted) {
      const JobRecord& job = state.jobs.at(number);
      kept[job.id].mutable_values()->insert(job.secrets.begin(), job.secrets.end());
    }
    transition.Transmit(name, std::move(command));
    node.holds_secrets_of = std::move(wanted);
  }
}

void RecoverSecrets(Transition& transition, NodeRecord& keeper, const wire::KeptSecrets& kept) {
  if (kept.jobs().empty()) return;
  for (auto& [number, job] : transition.state.jobs) {
    const auto found = kept.jobs().find(job.id);
    if (found == kept.jobs().end()) continue;
    keeper.holds_secrets_of.insert(number);
    if (job.lacks_secrets())
      job.secrets.insert(found->second.values().begin(), found->second.values().end());
  }
}

void FailIfSecretsAreLost(Transition& transition, JobRecord& job) {
  if (!job.lacks_secrets() || transition.now() < job.secrets_due) return;
  const auto names = std::views::keys(job.submission.secrets());
  std::vector<std::string> sorted(names.begin(), names.end());
  std::ranges::sort(sorted);
  transition.FailJob(
      job,
      MakeError(v1::Error::UNSCHEDULABLE,
                absl::StrCat("the controller has started again, and no agent had kept ",
                             ListSome(sorted), " of this job's `env`; secrets are never stored"),
                "Submit the job again."));
}

}  // namespace rankherd
