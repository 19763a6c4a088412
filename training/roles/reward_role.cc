#include "training/roles/reward_role.h"

#include <algorithm>
#include <mutex>

#include "common/text.h"
#include "job/gangs.h"
#include "job/wire_settings.h"
#include "runtime/client/promise.h"

namespace rankherd {
namespace {

constexpr size_t kMaxFailureBytes = 500;

std::span<const int32_t> TextTokensOf(const Completion& completion) {
  // The stop token is removed here, because decoding drops only special tokens, and not every stop
  // token is marked as special.
  const std::span<const int32_t> tokens = completion.tokens;
  return tokens.first(tokens.size() - (completion.stopped && !tokens.empty() ? 1 : 0));
}

bool HasOwnReward(const Completion& completion) {
  return completion.episode != nullptr && completion.episode->reward.has_value();
}

// Returns the rewards that the episodes' environments or programs gave, and `otherwise` for none.
std::vector<Score> OwnScoresOf(std::span<const Completion> completions, double otherwise) {
  std::vector<Score> scores;
  for (const Completion& completion : completions) {
    Score& score = scores.emplace_back(Score{.total = otherwise});
    if (completion.episode == nullptr) continue;
    score.text = completion.episode->reply;
    if (const std::optional<double> reward = completion.episode->reward)
      score.total = score.figures[completion.episode->reward_name] = *reward;
  }
  return scores;
}

Future<std::vector<Score>> ReadyScores(std::vector<Score> scores) {
  const Promise<std::vector<Score>> promise("score");
  promise.Set(std::move(scores));
  return promise.future();
}

// If a response `has_other` scores, those alone count when none of the actor's rewards applies.
std::vector<Score> ScoresIn(const std::vector<wire::ScoreReply>& replies,
                            const std::vector<std::string>& texts,
                            const std::vector<bool>& has_other, const Redactor& redactor) {
  std::vector<Score> scores;
  scores.reserve(texts.size());
  for (const wire::ScoreReply& reply : replies) {
    for (const wire::Score& score : reply.scores()) {
      scores.push_back({.total = has_other.at(scores.size()) && !score.graded() ? 0 : score.total(),
                        .failure = Clipped(redactor.Redact(score.failure()), kMaxFailureBytes),
                        .text = texts.at(scores.size())});
      for (const auto& [name, figure] : score.figures())
        scores.back().figures[ValidUtf8(redactor.Redact(name))] = figure;
      for (const auto& [name, note] : score.notes())
        scores.back().notes[ValidUtf8(redactor.Redact(name))] = ValidUtf8(redactor.Redact(note));
    }
  }
  return scores;
}

// Adds the totals and the figures of all later parts to those of the first.
std::vector<Score> SumOfParts(std::vector<std::vector<Score>> parts) {
  std::vector<Score> sums = std::move(parts.front());
  for (const std::vector<Score>& part : std::span(parts).subspan(1)) {
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i].total += part[i].total;
      for (const auto& [name, figure] : part[i].figures)
        sums[i].figures[sums[i].figures.contains(name) ? name + "-model" : name] = figure;
    }
  }
  return sums;
}

std::string KeyOfScoring(int step, const std::vector<wire::ScoreRequest::PromptGroup>& groups) {
  std::string digests;
  for (const wire::ScoreRequest::PromptGroup& group : groups)
    digests += KeptSamples::KeyOf({group.SerializeAsString()});
  return KeptSamples::KeyOf({absl::StrCat(step), digests});
}

wire::KeptResult ToKept(const std::string& key, const std::vector<Score>& scores) {
  wire::KeptResult result;
  result.set_key(key);
  for (const Score& score : scores) {
    wire::KeptResult::Score& kept = *result.add_scores();
    kept.set_total(score.total);
    kept.mutable_figures()->insert(score.figures.begin(), score.figures.end());
    kept.mutable_notes()->insert(score.notes.begin(), score.notes.end());
    kept.set_failure(ValidUtf8(score.failure));
  }
  return result;
}

Future<std::vector<Score>> FromKept(const wire::KeptResult& result,
                                    const std::vector<std::string>& texts) {
  std::vector<Score> scores;
  scores.reserve(texts.size());
  for (const wire::KeptResult::Score& kept : result.scores()) {
    scores.push_back({kept.total(),
                      {kept.figures().begin(), kept.figures().end()},
                      kept.failure(),
                      texts.at(scores.size()),
                      {kept.notes().begin(), kept.notes().end()}});
  }
  return ReadyScores(std::move(scores));
}

}  // namespace

absl::StatusOr<RewardActors> StartRewardActors(Job& job, const v1::JobSpec& spec,
                                               const std::string& copies) {
  if (spec.reward().empty()) return RewardActors();
  RH_ASSIGN(const Gang gang, job.Spawn({.name = "reward",
                                        .program = std::string(builtin::kRewardWorker),
                                        .slotless_size = RewardRanks(spec),
                                        .spread = true}));
  wire::RewardConfig config;
  for (const v1::JobSpec::Reward& reward : spec.reward()) *config.add_terms() = TermOf(reward);
  config.set_copies(copies);
  config.set_interpreter(spec.interpreter());
  *config.mutable_import_timeout() = spec.timeouts().startup();
  RH_ASSIGN(RewardActors actors, gang.Create<builtin::Reward>("reward", config).Get());
  return actors;
}

absl::StatusOr<wire::RewardNeeds> NeedsOf(const RewardActors& actors) {
  if (!actors) return wire::RewardNeeds();
  return actors->Call(0, builtin::Reward::kNeeds, wire::RewardNeedsRequest()).Get();
}

Future<std::vector<Score>> RewardRole::Score(std::span<const Prompt> prompts,
                                             std::span<const Completion> completions,
                                             const Scoring& scoring) {
  // The rewards do not see an episode that has failed.
  std::map<size_t, rankherd::Score> failed;
  std::vector<Completion> others;
  for (size_t i = 0; i < completions.size(); ++i) {
    if (const auto& episode = completions[i].episode; episode && !episode->failure.empty()) {
      failed[i] = {.total = failure_score_,
                   .failure = Clipped(episode->failure, kMaxFailureBytes),
                   .text = episode->reply};
    }
  }
  for (size_t i = 0; i < completions.size() && !failed.empty(); ++i) {
    if (!failed.contains(i)) others.push_back(completions[i]);
  }
  const auto sent = Send(prompts, failed.empty() ? completions : others, scoring);
  if (!sent.ok()) return Future<std::vector<rankherd::Score>>::Failed(sent.status());
  return sent->Then([failed](std::vector<rankherd::Score> scores) {
    for (const auto& [index, score] : failed)
      scores.insert(scores.begin() + static_cast<int64_t>(index), score);
    return scores;
  });
}

absl::StatusOr<std::vector<std::string>> RewardRole::TextsOf(
    std::span<const Completion> completions) {
  std::vector<std::span<const int32_t>> responses(completions.size());
  std::ranges::transform(completions, responses.begin(), TextTokensOf);
  RH_ASSIGN(std::vector<std::string> texts, data_.Decode(responses));
  for (size_t i = 0; i < completions.size(); ++i) {
    if (completions[i].episode != nullptr) texts[i] = completions[i].episode->reply;
  }
  return texts;
}

absl::StatusOr<Future<std::vector<Score>>> RewardRole::Send(std::span<const Prompt> prompts,
                                                            std::span<const Completion> completions,
                                                            const Scoring& scoring) {
  const auto is_episode = [](const Completion& one) { return one.episode != nullptr; };
  if (completions.empty() || (!actors_ && std::ranges::all_of(completions, is_episode)))
    return ReadyScores(OwnScoresOf(completions, NAN));
  if (!actors_) return Invalid("the driver asks for scores, and the job has no `reward`");
  RH_ASSIGN(std::vector<std::string> texts, TextsOf(completions));

  const FailureBudget budget =
      scoring.budget.value_or(FailureBudget(static_cast<int>(completions.size())));
  wire::ScoreRequest request;
  for (const int count : tolerance_.Tolerated(budget)) request.add_tolerated_failures(count);
  request.set_step(scoring.step > 0 ? scoring.step : step_.number());
  request.set_total_steps(step_.total_steps());
  request.set_epochs_per_step(static_cast<double>(prompts_per_step_) /
                              data_.size(Dataset::Split::kTrain));
  std::vector<wire::ScoreRequest::PromptGroup> groups;
  for (size_t i = 0; i < completions.size(); ++i) {
    const int index = completions[i].prompt;
    if (index < 0 || index >= std::ssize(prompts)) {
      return absl::OutOfRangeError(
          absl::StrCat("completion ", i, " is of prompt ", index, ", of ", prompts.size()));
    }
    if (i == 0 || index != completions[i - 1].prompt) {
      wire::ScoreRequest::PromptGroup& group = groups.emplace_back();
      group.set_row(prompts[index].row);
      group.set_answer(prompts[index].answer);
      group.set_context_json(prompts[index].context_json);
    }
    wire::ScoreRequest::Response& response = *groups.back().add_responses();
    response.set_text(texts[i]);
    response.mutable_tokens()->Add(completions[i].tokens.begin(), completions[i].tokens.end());
    if (is_episode(completions[i])) response.set_episode_json(completions[i].episode->context_json);
  }

  RH_TRY(SendDrills());
  const bool keeps = kept_ != nullptr && step_.under_way();
  const std::string key = keeps ? KeyOfScoring(request.step(), groups) : "";
  if (const auto kept = keeps ? kept_->Take(key) : std::nullopt) return FromKept(*kept, texts);

  const size_t parts = std::min<size_t>(groups.size(), actors_->size());
  std::vector<wire::ScoreRequest> requests(parts, request);
  for (size_t i = 0; i < groups.size(); ++i)
    *requests[i * parts / groups.size()].add_groups() = groups[i];
  std::vector<Future<wire::ScoreReply>> replies;
  replies.reserve(parts);
  for (const wire::ScoreRequest& part : requests)
    replies.push_back(SendToOne(*actors_, part, budget));
  RH_ASSIGN(std::vector<Future<std::vector<rankherd::Score>>> all, models_.Ask(groups));
  std::vector<bool> has_other(completions.size());
  for (size_t i = 0; i < completions.size(); ++i)
    has_other[i] = !all.empty() || HasOwnReward(completions[i]);
  if (std::ranges::any_of(completions, HasOwnReward))
    all.insert(all.begin(), ReadyScores(OwnScoresOf(completions, 0)));
  const auto of_actors = [texts = std::move(texts), has_other,
                          redactor = redactor_](const auto& found) {
    return ScoresIn(found, texts, has_other, *redactor);
  };
  all.insert(all.begin(), AllOf(std::move(replies)).Then(of_actors));
  Future<std::vector<rankherd::Score>> scores = AllOf(std::move(all)).Then(SumOfParts);
  if (!keeps) return scores;
  return scores.Then(
      [kept = kept_, key, step = step_.number(),
       once = std::make_shared<std::once_flag>()](std::vector<rankherd::Score> found) {
        std::call_once(*once, [&] { kept->Keep(step, ToKept(key, found)); });
        return found;
      });
}

absl::Status RewardRole::SendDrills() {
  wire::ScoreRequest request;
  *request.mutable_drills() = step_.TakeDrills("reward");
  if (!actors_ || request.drills().empty()) return absl::OkStatus();
  return actors_->Broadcast(builtin::Reward::kScore, request).Get().status();
}

Future<wire::ScoreReply> RewardRole::SendToOne(const ActorGroup<builtin::Reward>& actors,
                                               const wire::ScoreRequest& request,
                                               const FailureBudget& budget) {
  int64_t responses = 0;
  for (const auto& group : request.groups()) responses += group.responses_size();
  // The search starts at a different actor each time, so that idle actors take turns.
  int rank = static_cast<int>(calls_++ % actors.size());
  for (int other = 0; other < actors.size(); ++other) {
    if ((*loads_)[other] < (*loads_)[rank]) rank = other;
  }
  (*loads_)[rank] += responses;
  const Future<wire::ScoreReply> reply = actors.Call(rank, builtin::Reward::kScore, request);
  reply.OnReady([loads = loads_, rank, responses] { (*loads)[rank] -= responses; });
  // Every Get() of the future runs the function below, but the failures count only once.
  struct Verdict {
    std::once_flag once;
    absl::Status status;
  };
  return reply.AndThen([tolerance = tolerance_, rank, budget,
                        verdict = std::make_shared<Verdict>()](
                           wire::ScoreReply found) -> absl::StatusOr<wire::ScoreReply> {
    std::call_once(verdict->once, [&] { verdict->status = tolerance.Count(rank, found, budget); });
    RH_TRY(verdict->status);
    return found;
  });
}

}  // namespace rankherd
