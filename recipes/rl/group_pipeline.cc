#include "recipes/rl/group_pipeline.h"

#include <algorithm>
#include <utility>

namespace rankherd {
namespace {

bool ScoresAtOnce(const v1::JobSpec& spec) {
  if (spec.rollout().max_staleness() > 0) return true;
  const bool has_model = std::ranges::any_of(spec.reward(), &v1::JobSpec::Reward::has_model);
  if (has_model && spec.placement() == "colocated") return false;
  return std::ranges::any_of(spec.reward(), &v1::JobSpec::Reward::has_python);
}

}  // namespace

GroupPipeline::GroupPipeline(Training& training)
    : training_(training), scores_at_once_(ScoresAtOnce(training.spec())) {}

std::vector<int64_t> GroupPipeline::Launch(std::vector<Prompt> prompts, const Sampling& sampling,
                                           const FailureBudget& budget) {
  const Generation generation = training_.spec().has_episode()
                                    ? training_.rollout().RunEpisodes(prompts, sampling, budget)
                                    : training_.rollout().Generate(prompts, sampling);
  std::vector<int64_t> ids;
  for (int index = 0; index < std::ssize(prompts); ++index) {
    ids.push_back(next_tag_++);
    entries_.emplace(ids.back(), Entry{.group = {std::move(prompts[index])},
                                       .scoring = {.budget = budget, .step = sampling.step},
                                       .completions = generation.OfPrompt(index)});
    ready_.Watch(generation.OfPrompt(index), ids.back());
  }
  return ids;
}

absl::StatusOr<bool> GroupPipeline::Advance(Stage stage) {
  if (stage == Stage::kScored && !unsent_.empty()) SendForScoring(std::exchange(unsent_, {}));
  if (status().ok()) Handle(ready_.Take());
  RH_TRY(stage == Stage::kScored ? status() : generation_error_);
  return scoring_error_.ok();
}

bool GroupPipeline::Handle(const std::vector<int64_t>& tags) {
  for (const int64_t tag : tags) {
    if (entries_.contains(tag)) StoreCompletions(tag);
    if (const auto call = score_calls_.extract(tag)) StoreScores(call.mapped());
  }
  return std::ranges::count(tags, kOtherCall) > 0;
}

void GroupPipeline::StoreCompletions(int64_t id) {
  Entry& entry = entries_.at(id);
  if (!entry.completions) return;
  absl::StatusOr<std::vector<Completion>> completions = entry.completions->Get();
  entry.completions.reset();
  if (!completions.ok()) return generation_error_.Update(completions.status());
  for (Completion& completion : *completions)
    entry.group.samples.push_back({std::move(completion)});
  entry.stage = Stage::kGenerated;
  if (scores_at_once_) {
    SendForScoring({id});
  } else {
    unsent_.push_back(id);
  }
}

// All of the groups are from one launch, and so have the same budget.
void GroupPipeline::SendForScoring(std::vector<int64_t> groups) {
  std::ranges::sort(groups);
  std::vector<Prompt> prompts;
  std::vector<Completion> completions;
  for (const int64_t id : groups) {
    const auto& [prompt, samples] = entries_.at(id).group;
    for (const Sample& sample : samples)
      completions.emplace_back(sample.completion).prompt = static_cast<int>(prompts.size());
    prompts.push_back(
        {.row = prompt.row, .answer = prompt.answer, .context_json = prompt.context_json});
  }
  const Future<std::vector<Score>> scores =
      training_.rewards().Score(prompts, completions, entries_.at(groups.front()).scoring);
  score_calls_.emplace(next_tag_, ScoreCall{std::move(groups), scores});
  ready_.Watch(scores, next_tag_++);
}

void GroupPipeline::StoreScores(const ScoreCall& call) {
  absl::StatusOr<std::vector<Score>> scores = call.scores.Get();
  if (!scores.ok()) return scoring_error_.Update(scores.status());
  auto score = scores->begin();
  for (const int64_t id : call.groups) {
    Entry& entry = entries_.at(id);
    for (Sample& sample : entry.group.samples) {
      sample.score = std::move(*score++);
      sample.reward = sample.score.total;
    }
    entry.stage = Stage::kScored;
  }
}

}  // namespace rankherd
