#include "worker/reward/reward_actor.h"

#include <cmath>

#include "common/log.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/drill.h"
#include "worker/reward/builtin_rewards.h"

namespace rankherd {
namespace {

int ToleratedFailures(const wire::RewardTerm& spec, int samples) {
  // The epsilon undoes rounding: in floating point, 0.29 * 100 is slightly below 29.
  return static_cast<int>(spec.max_failures() * samples + 1e-9);
}

// Adds one reward's grade to a sample's `score` and weighted `total`. `total` stays unset until
// some reward applies to the sample.
void AddGrade(const wire::RewardTerm& spec, const std::string& name, const Grade& grade,
              std::optional<double>& total, wire::Score& score) {
  std::optional<double> value = grade.score;
  if (grade.failure) {
    score.set_failure(grade.failure->summary());
    value = spec.has_failure_score() ? spec.failure_score() : NAN;
  }
  for (const auto& [key, figure] : grade.extras)
    (*score.mutable_figures())[absl::StrCat(name, "/", key)] = figure;
  if (!value) return;
  if (std::isfinite(*value)) (*score.mutable_figures())[name] = *value;
  total = total.value_or(0) + spec.weight() * *value;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RewardActor>> RewardActor::Create(ActorContext& context,
                                                                 const wire::RewardConfig& config) {
  auto actor = std::make_unique<RewardActor>();
  actor->rank_ = context.rank();
  for (const wire::RewardTerm& spec : config.terms()) {
    std::string name =
        spec.has_python() ? spec.python().substr(spec.python().rfind(':') + 1) : spec.builtin();
    if (std::ranges::count(actor->terms_, name, &Term::name) > 0)
      absl::StrAppend(&name, "-", actor->terms_.size());
    Term& term = actor->terms_.emplace_back();
    term.spec = spec;
    term.name = std::move(name);
    if (spec.has_pattern()) term.pattern = std::make_unique<RE2>(spec.pattern());
    if (spec.has_python()) {
      RH_ASSIGN(term.python, PythonReward::Start(spec, config));
    }
  }
  return actor;
}

absl::StatusOr<wire::RewardNeeds> RewardActor::Needs(const wire::RewardNeedsRequest& /*request*/) {
  wire::RewardNeeds needs;
  for (const Term& term : terms_) {
    if (term.python == nullptr) continue;
    for (const std::string& column : term.python->form().columns_needed)
      (*needs.mutable_columns())[column] = term.spec.python();
  }
  return needs;
}

std::vector<Grade> RewardActor::Match(const Term& term, const wire::ScoreRequest& request) {
  std::vector<Grade> grades;
  for (const wire::ScoreRequest::PromptGroup& group : request.groups()) {
    for (const wire::ScoreRequest::Response& response : group.responses()) {
      const bool match = term.pattern != nullptr
                             ? IsRegexMatch(response.text(), group.answer(), *term.pattern)
                         : term.spec.builtin() == "gsm8k"
                             ? IsGsm8kMatch(response.text(), group.answer(), term.spec.strict())
                             : IsExactMatch(response.text(), group.answer());
      grades.push_back({.score = match ? 1.0 : 0.0});
      ReportProgress();
    }
  }
  return grades;
}

absl::Status RewardActor::CountFailures(Term& term, const std::vector<Grade>& grades, int samples) {
  const int tolerated = ToleratedFailures(term.spec, samples);
  for (const Grade& grade : grades) {
    if (!grade.failure) continue;
    v1::Error error = *grade.failure;
    if (++term.failures <= tolerated) {
      const auto traceback = error.evidence().fields().find("traceback");
      RH_LOG(kWarning, error.summary(), "\n",
             traceback == error.evidence().fields().end() ? "" : traceback->second.string_value());
      continue;
    }
    if (term.spec.max_failures() > 0) {
      absl::StrAppend(error.mutable_summary(), "; it has failed on ", term.failures, " of ",
                      samples, " samples, and max_failures allows ", tolerated);
    }
    return ToStatus(error);
  }
  return absl::OkStatus();
}

absl::StatusOr<wire::ScoreReply> RewardActor::Score(const wire::ScoreRequest& request) {
  RunDrills(request.drills(), rank_);
  if (std::exchange(budget_id_, request.budget()) != request.budget()) {
    failure_ = absl::OkStatus();
    for (Term& term : terms_) term.failures = 0;
  }
  RH_TRY(failure_);

  const auto shared = std::make_shared<const wire::ScoreRequest>(request);
  for (const Term& term : terms_) {
    if (term.python == nullptr) continue;
    term.python->Begin(shared,
                       ToleratedFailures(term.spec, request.budget_samples()) - term.failures);
  }
  std::vector<std::vector<Grade>> by_term;
  for (Term& term : terms_) {
    if (term.python != nullptr && !failure_.ok()) term.python->Abandon();
    by_term.push_back(term.python != nullptr ? term.python->Finish() : Match(term, request));
    failure_.Update(CountFailures(term, by_term.back(), request.budget_samples()));
  }
  RH_TRY(failure_);

  wire::ScoreReply reply;
  for (size_t sample = 0; sample < by_term.front().size(); ++sample) {
    wire::Score& score = *reply.add_scores();
    std::optional<double> total;
    for (size_t i = 0; i < terms_.size(); ++i)
      AddGrade(terms_[i].spec, terms_[i].name, by_term[i][sample], total, score);
    score.set_total(total.value_or(NAN));
  }
  return reply;
}

}  // namespace rankherd
