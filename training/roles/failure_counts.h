// FailureCounts counts each reward's failures against their budgets. The driver keeps these counts,
// because a budget may span many requests and several reward actors.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "rankherd/models.h"
#include "rankherd/v1/job.pb.h"
#include "rankherd/wire/reward.pb.h"

namespace rankherd {

// Returns how many failures `budget` allows if they may be this share of its samples.
int ToleratedFailures(double share, const FailureBudget& budget);

// Adds to the summary of an error that has exceeded a budget how large that budget was.
void ExplainBudget(v1::Error& error, int failures, double share, const FailureBudget& budget);

// This class is thread-safe.
class FailureCounts {
 public:
  explicit FailureCounts(const v1::JobSpec& spec);

  // Returns how many failures of each reward `budget` allows in all.
  std::vector<int> Tolerated(const FailureBudget& budget) const;

  // Counts the failures in the reply of reward actor `rank`, and returns the first one that exceeds
  // the budget. A later call with the same `call` number counts nothing, and has the same result.
  absl::Status Count(int64_t call, int rank, const wire::ScoreReply& reply,
                     const FailureBudget& budget);

 private:
  std::vector<double> max_failures_;
  absl::Mutex mutex_;
  // The number of failures, by the budget's id and the reward's index.
  std::map<std::pair<int64_t, int>, int> failures_ ABSL_GUARDED_BY(mutex_);
  // The result for each call that had a failure.
  std::map<int64_t, absl::Status> verdicts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
