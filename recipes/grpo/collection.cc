#include "recipes/grpo/collection.h"

#include <algorithm>
#include <utility>

namespace rankherd {
namespace {

Order WithOverlap(Order order, const v1::JobSpec& spec) {
  order.sampling.announce = std::ranges::any_of(spec.reward(), &v1::JobSpec::Reward::has_python);
  return order;
}

}  // namespace

Collection::Collection(Training& training, Order order)
    : training_(training),
      order_(WithOverlap(std::move(order), training.spec())),
      samples_(order_.prompts.size() * order_.sampling.samples_per_prompt),
      running_(order_.prompts.size(), order_.sampling.samples_per_prompt),
      generation_(training.rollout().Generate(order_.prompts, order_.sampling)) {}

std::span<Sample> Collection::SamplesOfPrompt(int index) {
  const size_t size = order_.sampling.samples_per_prompt;
  return std::span(samples_).subspan(index * size, size);
}

// A response may come twice: early, and then with its log-probs.
void Collection::Take(Completion completion) {
  Sample& sample = SamplesOfPrompt(completion.prompt)[completion.number];
  if (sample.length() == 0 && --running_[completion.prompt] == 0)
    ended_.push_back(completion.prompt);
  sample.completion = std::move(completion);
}

absl::Status Collection::Advance() {
  if (!order_.sampling.announce || has_responses_) return absl::OkStatus();
  RH_ASSIGN(std::vector<Completion> news, generation_.TakeEnded());
  for (Completion& completion : news) Take(std::move(completion));
  // The rewards serve one request at a time, and only a large one fills their pools.
  if (pending_.empty() || pending_.back().scores.WaitFor(absl::ZeroDuration())) ScoreEndedGroups();
  return absl::OkStatus();
}

absl::Status Collection::AwaitResponses() {
  if (has_responses_) return absl::OkStatus();
  while (order_.sampling.announce && !generation_.WaitFor(kAdvancePeriod)) {
    RH_TRY(Advance());
    RH_TRY(StoreScores(/*wait=*/false));
  }
  RH_ASSIGN(std::vector<Completion> completions, generation_.Get());
  has_responses_ = true;
  for (Completion& completion : completions) Take(std::move(completion));
  // Another batch may come before AwaitScores(), and the rewards count failures for one at a time.
  if (order_.sampling.announce) ScoreEndedGroups();
  return absl::OkStatus();
}

absl::StatusOr<Batch> Collection::AwaitScores() {
  ScoreEndedGroups();
  RH_TRY(StoreScores(/*wait=*/true));
  return Batch{std::move(order_.prompts), std::move(samples_)};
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
       training_.rewards().Score(order_.prompts, completions,
                                 {.budget = order_.budget, .step = order_.sampling.step})});
}

absl::Status Collection::StoreScores(bool wait) {
  while (!pending_.empty() && (wait || pending_.front().scores.WaitFor(absl::ZeroDuration()))) {
    absl::StatusOr<std::vector<Score>> scores = pending_.front().scores.Get();
    if (!scores.ok()) {
      // The error is then the same however early it came.
      training_.job().SetPhase(order_.sampling.step, order_.scoring_phase);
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
