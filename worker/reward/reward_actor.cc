#include "worker/reward/reward_actor.h"

#include <cmath>
#include <functional>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "runtime/drill.h"
#include "worker/reward/builtin_rewards.h"

namespace rankherd {
namespace {

constexpr size_t kMaxPredictionBytes = 1000;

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
  for (const auto& [key, note] : grade.notes)
    (*score.mutable_notes())[absl::StrCat(name, "/", key)] = note;
  if (!value) return;
  if (std::isfinite(*value)) (*score.mutable_figures())[name] = *value;
  total = total.value_or(0) + spec.weight() * *value;
}

std::optional<std::string> PredictionIn(std::string_view response, const wire::RewardTerm& spec,
                                        const RE2* pattern) {
  if (pattern != nullptr) return RegexPrediction(response, *pattern);
  if (spec.builtin() == "gsm8k") return Gsm8kPrediction(response, spec.strict());
  return std::string(absl::StripAsciiWhitespace(response));
}

void LogFailure(const v1::Error& error) {
  const auto traceback = error.evidence().fields().find("traceback");
  RH_LOG(kWarning, error.summary(), "\n",
         traceback == error.evidence().fields().end() ? "" : traceback->second.string_value());
}

}  // namespace

// A Reply collects each reward's grades for one request, and responds once it has all of them. It
// is thread-safe, and holds copies of what it needs, because the actor may be destroyed meanwhile.
class RewardActor::Reply {
 public:
  Reply(const RewardActor& actor, int responses, Responder<wire::ScoreReply> responder)
      : longest_call_(actor.longest_call_),
        responder_(std::move(responder)),
        by_term_(actor.terms_.size(), std::vector<Grade>(responses)),
        missing_(actor.terms_.size()) {
    for (const Term& term : actor.terms_) terms_.emplace_back(term.spec, term.name);
  }

  void CountRunning(size_t term, int change) {
    const absl::MutexLock lock(mutex_);
    running_ += change;
    if (change > 0) {
      responder_.ExpectWithin(longest_call_, "scoring with " + terms_[term].first.python());
    } else if (running_ == 0) {
      responder_.ExpectWithin(kLimitWhileQueued, "waiting for a free process of a reward");
    }
  }

  void Add(size_t term, std::vector<Grade> grades, bool gave_up) {
    const absl::MutexLock lock(mutex_);
    if (missing_ == 0) return;
    by_term_[term] = std::move(grades);
    missing_ = gave_up ? 0 : missing_ - 1;
    if (missing_ == 0) responder_.Send(Combine());
  }

 private:
  wire::ScoreReply Combine() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    wire::ScoreReply reply;
    for (size_t sample = 0; sample < by_term_.front().size(); ++sample) {
      wire::Score& score = *reply.add_scores();
      std::optional<double> total;
      for (size_t term = 0; term < terms_.size(); ++term) {
        const Grade& grade = by_term_[term][sample];
        AddGrade(terms_[term].first, terms_[term].second, grade, total, score);
        if (!grade.failure) continue;
        LogFailure(*grade.failure);
        wire::ScoreReply::Failure& failure = *reply.add_failures();
        failure.set_term(static_cast<int>(term));
        *failure.mutable_error() = *grade.failure;
      }
      score.set_total(total.value_or(NAN));
      score.set_graded(total.has_value());
    }
    return reply;
  }

  const absl::Duration longest_call_;
  const Responder<wire::ScoreReply> responder_;
  // Each reward's settings and its name.
  std::vector<std::pair<wire::RewardTerm, std::string>> terms_;
  absl::Mutex mutex_;
  std::vector<std::vector<Grade>> by_term_ ABSL_GUARDED_BY(mutex_);
  size_t missing_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
};

absl::StatusOr<std::unique_ptr<RewardActor>> RewardActor::Create(ActorContext& context,
                                                                 const wire::RewardConfig& config) {
  auto actor = std::make_unique<RewardActor>();
  actor->rank_ = context.rank();
  for (const wire::RewardTerm& spec : config.terms()) {
    std::string name =
        spec.has_python() ? spec.python().substr(spec.python().rfind(':') + 1) : spec.builtin();
    if (!spec.name().empty()) {
      name = spec.name();
    } else if (std::ranges::count(actor->terms_, name, &Term::name) > 0 ||
               std::ranges::count(config.terms(), name, &wire::RewardTerm::name) > 0) {
      absl::StrAppend(&name, "-", actor->terms_.size());
    }
    Term& term = actor->terms_.emplace_back();
    term.spec = spec;
    term.name = std::move(name);
    if (spec.has_pattern()) term.pattern = std::make_unique<RE2>(spec.pattern());
    if (spec.has_python()) {
      RH_ASSIGN(term.python, PythonReward::Start(spec, config));
      actor->longest_call_ = std::max(actor->longest_call_, term.python->longest_call());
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
    if (!term.spec.has_builtin()) {
      grades.resize(grades.size() + group.responses_size());
      continue;
    }
    for (const wire::ScoreRequest::Response& response : group.responses()) {
      const bool match = term.pattern != nullptr
                             ? IsRegexMatch(response.text(), group.answer(), *term.pattern)
                         : term.spec.builtin() == "gsm8k"
                             ? IsGsm8kMatch(response.text(), group.answer(), term.spec.strict())
                             : IsExactMatch(response.text(), group.answer());
      Grade& grade = grades.emplace_back(Grade{.score = match ? 1.0 : 0.0});
      if (const auto prediction = PredictionIn(response.text(), term.spec, term.pattern.get()))
        grade.notes["pred"] = ValidUtf8(Clipped(*prediction, kMaxPredictionBytes));
      ReportProgress();
    }
  }
  return grades;
}

void RewardActor::Score(const wire::ScoreRequest& request,
                        const Responder<wire::ScoreReply>& responder) {
  RunDrills(request.drills(), rank_);
  int responses = 0;
  for (const auto& group : request.groups()) responses += group.responses_size();
  if (responses == 0) return responder.Send(wire::ScoreReply());

  const auto shared = std::make_shared<const wire::ScoreRequest>(request);
  const auto reply = std::make_shared<Reply>(*this, responses, responder);
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (terms_[i].python == nullptr) continue;
    terms_[i].python->Score(
        shared, request.tolerated_failures().at(static_cast<int>(i)),
        {std::bind_front(&Reply::CountRunning, reply, i), std::bind_front(&Reply::Add, reply, i)});
  }
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (terms_[i].python == nullptr) reply->Add(i, Match(terms_[i], request), /*gave_up=*/false);
  }
}

}  // namespace rankherd
