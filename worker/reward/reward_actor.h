// RewardActor scores responses with the weighted sum of a job's rewards.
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

  // Scores each response. A Python reward that raises or times out never silently scores 0. Once it
  // has failed on more samples than `max_failures` allows, this returns REWARD_FAILED.
  absl::StatusOr<wire::ScoreReply> Score(const wire::ScoreRequest& request);

  absl::StatusOr<wire::RewardNeeds> Needs(const wire::RewardNeedsRequest& request);

  absl::StatusOr<wire::Trace> Trace(const wire::TraceRequest& request) {
    return SwitchTrace(request.record());
  }

 private:
  struct Term {
    wire::RewardTerm spec;
    // The name of this reward in metrics.
    std::string name;
    std::unique_ptr<RE2> pattern;
    std::unique_ptr<PythonReward> python;
    // The number of samples of the current batch on which this reward has failed.
    int failures = 0;
  };

  static std::vector<Grade> Match(const Term& term, const wire::ScoreRequest& request);
  static absl::Status CountFailures(Term& term, const std::vector<Grade>& grades, int samples);

  int rank_ = 0;
  std::vector<Term> terms_;
  int64_t budget_id_ = -1;
  // The error that exhausted the current batch's failure budget. The batch's later requests fail
  // with it too.
  absl::Status failure_;
};

}  // namespace rankherd
