// Scores responses by the weighted sum of a job's rewards.
#pragma once

#include <memory>
#include <vector>

#include "common/python.h"
#include "rankherd/actor.h"
#include "rankherd/wire/actors.pb.h"
#include "re2/re2.h"

namespace rankherd {

class RewardActor final : public Actor {
 public:
  // Imports each Python reward, so that a broken one is refused before any model is loaded.
  static absl::StatusOr<std::unique_ptr<RewardActor>> Create(ActorContext& context,
                                                             const wire::RewardConfig& config);

  // A Python reward that raises or runs out of time is REWARD_FAILED, never a score of 0.
  absl::StatusOr<wire::ScoreReply> Score(const wire::ScoreRequest& request);

 private:
  struct Term {
    v1::JobSpec::Reward spec;
    std::unique_ptr<RE2> pattern;
    std::unique_ptr<PythonProcess> python;
  };

  static absl::StatusOr<double> ScoreTerm(const Term& term, const wire::ScoreRequest::Item& item);

  int rank_ = 0;
  std::vector<Term> terms_;
};

}  // namespace rankherd
