#include "training/roles/failure_counts.h"

#include <map>

#include "absl/synchronization/mutex.h"
#include "actors/reward.h"
#include "common/status.h"

namespace rankherd {

struct FailureBudget::Counts {
  absl::Mutex mutex;
  std::map<int, int> by_source ABSL_GUARDED_BY(mutex);
};

FailureBudget::FailureBudget(int samples)
    : samples_(samples), counts_(std::make_shared<Counts>()) {}

int FailureBudget::CountFailure(int source) const {
  const absl::MutexLock lock(counts_->mutex);
  return ++counts_->by_source[source];
}

int ToleratedFailures(double share, const FailureBudget& budget) {
  // The epsilon undoes rounding: in floating point, 0.29 * 100 is slightly below 29.
  return static_cast<int>(share * budget.samples() + 1e-9);
}

void ExplainBudget(v1::Error& error, int failures, double share, const FailureBudget& budget) {
  if (share == 0) return;
  absl::StrAppend(error.mutable_summary(), "; it has failed on ", failures, " of ",
                  budget.samples(), " samples, and max_failures allows ",
                  ToleratedFailures(share, budget));
}

RewardTolerance::RewardTolerance(const v1::JobSpec& spec) {
  for (const v1::JobSpec::Reward& term : spec.reward())
    max_failures_.push_back(term.max_failures());
}

std::vector<int> RewardTolerance::Tolerated(const FailureBudget& budget) const {
  std::vector<int> tolerated;
  tolerated.reserve(max_failures_.size());
  for (const double share : max_failures_) tolerated.push_back(ToleratedFailures(share, budget));
  return tolerated;
}

absl::Status RewardTolerance::Count(int rank, const wire::ScoreReply& reply,
                                    const FailureBudget& budget) const {
  const std::vector<int> tolerated = Tolerated(budget);
  for (const wire::ScoreReply::Failure& failure : reply.failures()) {
    const int count = budget.CountFailure(failure.term());
    if (count <= tolerated.at(failure.term())) continue;
    v1::Error error = failure.error();
    ExplainBudget(error, count, max_failures_[failure.term()], budget);
    BlameActor(error, builtin::Reward::kType, rank, builtin::Reward::kScore.name);
    return ToStatus(error);
  }
  return absl::OkStatus();
}

}  // namespace rankherd
