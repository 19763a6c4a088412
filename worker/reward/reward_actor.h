// Scores responses by the weighted sum of a job's rewards.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "rankherd/actor.h"
#include "rankherd/wire/reward.pb.h"
#include "re2/re2.h"
#include "runtime/trace.h"
#include "worker/reward/python_reward.h"

namespace rankherd {

class RewardActor final : public Actor {
 public:
  // Imports each Python reward, so that a broken one is refused before any model is loaded.
  static absl::StatusOr<std::unique_ptr<RewardActor>> Create(ActorContext& context,
                                                             const wire::RewardConfig& config);

  // A Python reward that raises or runs out of time never gives a silent 0. Beyond its budget of
  // failures, this is REWARD_FAILED.
  absl::StatusOr<wire::ScoreReply> Score(const wire::ScoreRequest& request);

  absl::StatusOr<wire::RewardNeeds> Needs(const wire::RewardNeedsRequest& request);

  absl::StatusOr<wire::Trace> Trace(const wire::TraceRequest& request) {
    return SwitchTrace(request.record());
  }

 private:
  struct Term {
    wire::RewardTerm spec;
    // In metrics.
    std::string name;
    std::unique_ptr<RE2> pattern;
    std::unique_ptr<PythonReward> python;
    // In the batch under way.
    int failures = 0;
  };

  static std::vector<Grade> Match(const Term& term, const wire::ScoreRequest& request);
  static absl::Status CountFailures(Term& term, const std::vector<Grade>& grades, int samples);

  int rank_ = 0;
  std::vector<Term> terms_;
  int64_t budget_ = -1;
  // Once the budget is spent, its other requests fail too.
  absl::Status failure_;
};

}  // namespace rankherd
