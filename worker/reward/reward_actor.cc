#include "worker/reward/reward_actor.h"

#include <cmath>

#include "common/drill.h"
#include "common/status.h"
#include "google/protobuf/util/time_util.h"
#include "rankherd/progress.h"
#include "worker/reward/builtin_rewards.h"

namespace rankherd {
namespace {

// So that a late reward is REWARD_FAILED, with its row, before this actor is taken to be hung.
constexpr absl::Duration kTimeToReport = absl::Seconds(10);

absl::StatusOr<std::unique_ptr<PythonProcess>> ImportReward(const std::string& target) {
  RH_ASSIGN(PythonProcess host, PythonProcess::StartRewardHost());
  const DeclaredWait wait(DeclaredWait::Limit::kStartup, "importing " + target);
  const auto loaded = host.Call("load", {{"target", target}});
  if (loaded.ok()) return std::make_unique<PythonProcess>(std::move(host));
  v1::Error error =
      MakeError(v1::Error::INVALID_JOB,
                absl::IsInvalidArgument(loaded.status())
                    ? loaded.status().message()
                    : Prefixed("while importing " + target, loaded.status()).message());
  if (!host.Traceback().empty()) AddEvidence(error, "traceback", host.Traceback());
  return ToStatus(error, absl::StatusCode::kInvalidArgument);
}

absl::StatusOr<double> CallReward(PythonProcess& host, const v1::JobSpec::Reward& spec,
                                  const wire::ScoreRequest::Item& item) {
  const absl::Duration timeout =
      absl::Milliseconds(google::protobuf::util::TimeUtil::DurationToMilliseconds(spec.timeout()));
  const DeclaredWait wait(timeout + kTimeToReport,
                          absl::StrCat("scoring row ", item.row(), " with ", spec.python()));
  const auto score = host.Call(
      "score", {{"response", item.response()}, {"context", item.context_json()}}, timeout);
  if (score.ok()) return score->is_number() ? score->get<double>() : NAN;

  const bool late = absl::IsDeadlineExceeded(score.status());
  v1::Error error =
      MakeError(PythonProcess::KindOf(score.status(), v1::Error::REWARD_FAILED),
                absl::StrCat(spec.python(), " on row ", item.row(), ": ",
                             late ? "no result within " + absl::FormatDuration(timeout)
                                  : score.status().message()),
                late ? "Raise the reward's `timeout`, or bound its work."
                     : "Fix the reward, or have it return None to leave a sample unscored.");
  if (error.kind() == v1::Error::OUT_OF_MEMORY)
    error.set_hint("Bound the memory that the reward uses on a response like this one.");
  if (error.kind() == v1::Error::WORKER_FROZEN) error.set_hint("Find who sent it SIGSTOP.");
  AddEvidence(error, "row", item.row());
  AddEvidence(error, "response", item.response());
  if (!host.Traceback().empty()) AddEvidence(error, "traceback", host.Traceback());
  return ToStatus(error);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RewardActor>> RewardActor::Create(ActorContext& context,
                                                                 const wire::RewardConfig& config) {
  auto actor = std::make_unique<RewardActor>();
  actor->rank_ = context.rank();
  for (const v1::JobSpec::Reward& spec : config.terms()) {
    Term& term = actor->terms_.emplace_back();
    term.spec = spec;
    if (spec.has_pattern()) term.pattern = std::make_unique<RE2>(spec.pattern());
    if (spec.has_python()) {
      RH_ASSIGN(term.python, ImportReward(spec.python()));
    }
  }
  return actor;
}

absl::StatusOr<double> RewardActor::ScoreTerm(const Term& term,
                                              const wire::ScoreRequest::Item& item) {
  if (term.python != nullptr) return CallReward(*term.python, term.spec, item);
  const bool match = term.pattern != nullptr
                         ? IsRegexMatch(item.response(), item.answer(), *term.pattern)
                     : term.spec.builtin() == "gsm8k"
                         ? IsGsm8kMatch(item.response(), item.answer(), term.spec.strict())
                         : IsExactMatch(item.response(), item.answer());
  return match ? 1.0 : 0.0;
}

absl::StatusOr<wire::ScoreReply> RewardActor::Score(const wire::ScoreRequest& request) {
  RunDrills(request.drills(), rank_);
  wire::ScoreReply reply;
  for (const wire::ScoreRequest::Item& item : request.items()) {
    double sum = 0;
    for (const Term& term : terms_) {
      RH_ASSIGN(const double score, ScoreTerm(term, item));
      sum += term.spec.weight() * score;
    }
    reply.add_scores(sum);
    ReportProgress();
  }
  return reply;
}

}  // namespace rankherd
