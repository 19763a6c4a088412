// rankherd-grpo is the default driver. It trains with GRPO, in which a response's advantage comes
// from comparing its reward with those of the other responses to its prompt.
#include "recipes/grpo/advantage.h"
#include "recipes/rl/recipe.h"

namespace rankherd {
namespace {

absl::Status AddAdvantages(Training& training, std::span<Sample> samples) {
  const v1::JobSpec::Grpo& grpo = training.spec().grpo();
  const size_t group_size = grpo.samples_per_prompt();
  // Each group's rewards are replaced by its advantages.
  std::vector<std::vector<double>> groups;
  for (size_t first = 0; first < samples.size(); first += group_size)
    groups.push_back(RewardsOf(samples.subspan(first, group_size)));
  if (training.has_own_advantage()) {
    RH_ASSIGN(groups, training.OwnAdvantages(groups));
  } else {
    for (std::vector<double>& group : groups) group = GroupAdvantages(group, grpo.advantage());
  }
  for (size_t i = 0; i < samples.size(); ++i)
    samples[i].advantage = groups[i / group_size][i % group_size];
  return absl::OkStatus();
}

absl::Status Learn(RlRecipe& recipe, Step& step) {
  Training& training = recipe.training();
  RH_TRY(AddAdvantages(training, step.trained()));
  RH_TRY(recipe.AddReferenceLogProbs(step));
  RH_TRY(recipe.AddOldLogProbs(step));
  RH_TRY(training.EnterPhase(kTrainPhase, "update_actor"));
  for (const std::span<Sample> mini_batch : recipe.MiniBatches(step)) {
    const Future<BackwardResult> backward =
        training.policy().Backward(recipe.Sequences(step, mini_batch), recipe.PolicyLoss());
    RH_TRY(recipe.UpdatePolicy(backward, step, mini_batch));
  }
  return absl::OkStatus();
}

absl::Status RunGrpo(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  RlRecipe recipe(*training);
  return recipe.Run([&](Step& step) { return Learn(recipe, step); });
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunGrpo); }
