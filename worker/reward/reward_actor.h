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
  // A request has a deadline only while a Python process works on it, because it may queue behind
  // any number of others.
  static constexpr absl::Duration kLimitWhileQueued = absl::InfiniteDuration();

  // Imports each Python reward, so that a broken one is refused before any model is loaded.
  static absl::StatusOr<std::unique_ptr<RewardActor>> Create(ActorContext& context,
                                                             const wire::RewardConfig& config);

  // Scores each response. A Python reward that raises or times out never silently scores 0, and the
  // reply lists each such failure.
  void Score(const wire::ScoreRequest& request, const Responder<wire::ScoreReply>& responder);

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
  };
  class Reply;

  static std::vector<Grade> Match(const Term& term, const wire::ScoreRequest& request);

  int rank_ = 0;
  std::vector<Term> terms_;
  // The longest time that a call of any Python reward can take.
  absl::Duration longest_call_;
};

}  // namespace rankherd
