#include "recipes/grpo/collection.h"

#include <algorithm>
#include <utility>

namespace rankherd {
namespace {

BatchRequest WithOverlap(BatchRequest request, const v1::JobSpec& spec) {
  request.sampling.announce = std::ranges::any_of(spec.reward(), &v1::JobSpec::Reward::has_python);
  return request;
}

}  // namespace

Collection::Collection(Training& training, BatchRequest request)
    : training_(training),
      request_(WithOverlap(std::move(request), training.spec())),
      samples_(request_.prompts.size() * request_.sampling.samples_per_prompt),
      running_(request_.prompts.size(), request_.sampling.samples_per_prompt),
      generation_(training.rollout().Generate(request_.prompts, request_.sampling)) {}

std::span<Sample> Collection::SamplesOfPrompt(int index) {
  const size_t size = request_.sampling.samples_per_prompt;
  return std::span(samples_).subspan(index * size, size);
}

// Stores a finished response. The same response may arrive twice: first as an early notice, and
// then with its log-probs.
void Collection::Take(Completion completion) {
  Sample& sample = SamplesOfPrompt(completion.prompt)[completion.number];
  if (sample.length() == 0 && --running_[completion.prompt] == 0)
    ended_.push_back(completion.prompt);
  sample.completion = std::move(completion);
}

absl::Status Collection::Advance() {
  if (!request_.sampling.announce || has_responses_) return absl::OkStatus();
  RH_ASSIGN(std::vector<Completion> news, generation_.TakeEnded());
  for (Completion& completion : news) Take(std::move(completion));
  // New groups are held back until the previous request is done. The reward actor serves one
  // request at a time, and only a large request keeps its process pools busy.
  if (pending_.empty() || pending_.back().scores.WaitFor(absl::ZeroDuration())) ScoreEndedGroups();
  return absl::OkStatus();
}

absl::Status Collection::AwaitResponses() {
  if (has_responses_) return absl::OkStatus();
  while (request_.sampling.announce && !generation_.WaitFor(kAdvancePeriod)) {
    RH_TRY(Advance());
    RH_TRY(StoreScores(/*wait=*/false));
  }
  RH_ASSIGN(std::vector<Completion> completions, generation_.Get());
  has_responses_ = true;
  for (Completion& completion : completions) Take(std::move(completion));
  // The remaining groups are sent at once. Another batch, such as a validation batch, may be scored
  // before AwaitScores() is called, and the reward actor tracks one batch's failures at a time.
  if (request_.sampling.announce) ScoreEndedGroups();
  return absl::OkStatus();
}

absl::StatusOr<Batch> Collection::AwaitScores() {
  ScoreEndedGroups();
  RH_TRY(StoreScores(/*wait=*/true));
  return Batch{std::move(request_.prompts), std::move(samples_)};
}

void Collection::ScoreEndedGroups() {
  if (ended_.empty()) return;
  std::ranges::sort(ended_);
  std::vector<Completion> completions;
  for (const int index : ended_)
    std::ranges::transform(SamplesOfPrompt(index), std::back_inserter(completions),
                           &Sample::completion);
  pending_.push_back(
      {std::exchange(ended_, {}),
       training_.rewards().Score(request_.prompts, completions,
                                 {.budget = request_.budget, .step = request_.sampling.step})});
}

absl::Status Collection::StoreScores(bool wait) {
  while (!pending_.empty() && (wait || pending_.front().scores.WaitFor(absl::ZeroDuration()))) {
    absl::StatusOr<std::vector<Score>> scores = pending_.front().scores.Get();
    if (!scores.ok()) {
      // The scoring phase is set so that the error names the same phase even if it arrived during
      // generation.
      training_.job().SetPhase(request_.sampling.step, request_.scoring_phase);
      return scores.status();
    }
    auto score = scores->begin();
    for (const int index : pending_.front().groups) {
      for (Sample& sample : SamplesOfPrompt(index)) {
        sample.score = std::move(*score++);
        sample.reward = sample.score.total;
      }
    }
    pending_.pop_front();
  }
  return absl::OkStatus();
}

}  // namespace rankherd
