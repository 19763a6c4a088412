#include "training/roles/failure_counts.h"

#include "actors/reward.h"
#include "common/status.h"

namespace rankherd {

int ToleratedFailures(double share, const FailureBudget& budget) {
  // The epsilon undoes rounding: in floating point, 0.29 * 100 is slightly below 29.
  return static_cast<int>(share * budget.samples + 1e-9);
}

void ExplainBudget(v1::Error& error, int failures, double share, const FailureBudget& budget) {
  if (share == 0) return;
  absl::StrAppend(error.mutable_summary(), "; it has failed on ", failures, " of ", budget.samples,
                  " samples, and max_failures allows ", ToleratedFailures(share, budget));
}

FailureCounts::FailureCounts(const v1::JobSpec& spec) {
  for (const v1::JobSpec::Reward& term : spec.reward())
    max_failures_.push_back(term.max_failures());
}

std::vector<int> FailureCounts::Tolerated(const FailureBudget& budget) const {
  std::vector<int> tolerated;
  tolerated.reserve(max_failures_.size());
  for (const double share : max_failures_) tolerated.push_back(ToleratedFailures(share, budget));
  return tolerated;
}

absl::Status FailureCounts::Count(int64_t call, int rank, const wire::ScoreReply& reply,
                                  const FailureBudget& budget) {
  if (reply.failures().empty()) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  const auto [verdict, is_new] = verdicts_.try_emplace(call);
  if (!is_new) return verdict->second;
  const std::vector<int> tolerated = Tolerated(budget);
  for (const wire::ScoreReply::Failure& failure : reply.failures()) {
    const int count = ++failures_[{budget.id, failure.term()}];
    if (count <= tolerated.at(failure.term())) continue;
    v1::Error error = failure.error();
    ExplainBudget(error, count, max_failures_[failure.term()], budget);
    BlameActor(error, builtin::Reward::kType, rank, builtin::Reward::kScore.name);
    return verdict->second = ToStatus(error);
  }
  return absl::OkStatus();
}

}  // namespace rankherd
