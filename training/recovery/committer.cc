#include "training/recovery/committer.h"

#include <ranges>

#include "common/status.h"
#include "job/gangs.h"
#include "runtime/client/reply_set.h"
#include "storage/snapshot.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {

Committer::Committer(Job& job, const v1::JobSpec& spec, std::span<const TrainedActors> models,
                     std::optional<SnapshotPlan> plan)
    : job_(job),
      spec_(spec),
      models_(models),
      plan_(std::move(plan)),
      next_snapshot_(FirstSnapshotOf(job.attempt().number)) {}

// The driver may be ending with an error, after which the ranks might never reply.
Committer::~Committer() {
  if (replies_) replies_->Cancel();
}

absl::Status Committer::GiveUpSnapshots(std::string_view why) {
  job_.Say(
      absl::StrCat("warning: the job takes no snapshots, so a fault may lose the steps since "
                   "its last checkpoint: ",
                   why));
  const std::optional<SnapshotPlan> plan = std::exchange(plan_, std::nullopt);
  return plan ? plan->catalog.KeepOnly({}) : absl::OkStatus();
}

absl::Status Committer::Commit(const wire::FinishedStep& step, std::function<void()> announce) {
  RH_TRY(Await());
  wire::CommitRequest common;
  *common.mutable_step() = step;
  if (plan_) {
    common.set_snapshot(next_snapshot_++);
    common.mutable_kept()->Add(plan_->kept.begin(), plan_->kept.end());
  }
  const auto without_buddy = std::make_shared<const wire::CommitRequest>(common);
  std::map<int, std::shared_ptr<const wire::CommitRequest>> by_agent;
  std::vector<Future<std::vector<wire::CommitReply>>> calls;
  for (const TrainedActors& model : models_) {
    SharedRequests<wire::CommitRequest> requests(model.ranks.size(), without_buddy);
    const std::string gang = IsColocated(spec_) ? "policy" : model.role.name;
    for (int rank = 0; plan_ && rank < model.ranks.size(); ++rank) {
      const int agent = plan_->AgentOf(gang, rank);
      if (plan_->BuddyOf(agent) == agent) continue;
      if (!by_agent.contains(agent)) {
        *common.mutable_buddy() = plan_->catalog.where.agents(plan_->BuddyOf(agent));
        by_agent[agent] = std::make_shared<const wire::CommitRequest>(common);
      }
      requests[rank] = by_agent[agent];
    }
    calls.push_back(model.ranks.ScatterShared(builtin::TrainedModel::kCommit, requests));
  }
  const Replies& replies = replies_.emplace(AllOf(std::move(calls)));
  const auto ready = std::make_shared<std::promise<void>>();
  announcement_ = std::async(std::launch::async, [replies, announce = std::move(announce),
                                                  is_ready = ready->get_future()] {
    DoNotCountAsCaller();
    is_ready.wait();
    if (replies.Get().ok()) announce();
  });
  replies.OnReady([ready] { ready->set_value(); });
  return plan_ ? absl::OkStatus() : Await();
}

absl::Status Committer::Await() {
  if (!replies_) return absl::OkStatus();
  const auto replies = replies_->Get();
  announcement_.get();
  replies_.reset();
  RH_TRY(replies);
  for (const wire::CommitReply& reply : std::views::join(*replies)) {
    if (!reply.refusal().empty()) return GiveUpSnapshots(reply.refusal());
  }
  if (plan_) plan_->kept = {next_snapshot_ - 1};
  return absl::OkStatus();
}

bool Committer::busy() const {
  return replies_ && announcement_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

}  // namespace rankherd
