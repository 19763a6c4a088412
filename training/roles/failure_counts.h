// This file counts the failures of rewards and episodes against their budgets. The driver keeps the
// counts, because a budget may span many requests and several reward actors.
#pragma once

#include <vector>

#include "rankherd/models.h"
#include "rankherd/v1/job.pb.h"
#include "rankherd/wire/reward.pb.h"

namespace rankherd {

// Returns how many failures `budget` allows if they may be this share of its samples.
int ToleratedFailures(double share, const FailureBudget& budget);

// Adds to the summary of an error that has exceeded a budget how large that budget was.
void ExplainBudget(v1::Error& error, int failures, double share, const FailureBudget& budget);

// RewardTolerance has the `max_failures` of each of the job's rewards.
class RewardTolerance {
 public:
  explicit RewardTolerance(const v1::JobSpec& spec);

  // Returns how many failures of each reward `budget` allows in all.
  std::vector<int> Tolerated(const FailureBudget& budget) const;

  // Counts the failures in the reply of reward actor `rank`, and returns the first one that exceeds
  // the budget.
  absl::Status Count(int rank, const wire::ScoreReply& reply, const FailureBudget& budget) const;

 private:
  std::vector<double> max_failures_;
};

}  // namespace rankherd
