// rankherd-grpo is the default driver. It trains with GRPO, in which a response's advantage comes
// from comparing its reward with those of the other responses to its prompt.
#include "recipes/grpo/advantage.h"
#include "recipes/rl/recipe.h"

namespace rankherd {
namespace {

void AddAdvantages(Step& step, const v1::JobSpec::Grpo& grpo) {
  const size_t group_size = grpo.samples_per_prompt();
  for (std::span<Sample> rest = step.trained(); !rest.empty(); rest = rest.subspan(group_size)) {
    const std::vector<double> advantages =
        GroupAdvantages(RewardsOf(rest.first(group_size)), grpo.advantage());
    for (size_t i = 0; i < group_size; ++i) rest[i].advantage = advantages[i];
  }
}

absl::Status Learn(RlRecipe& recipe, Step& step) {
  Training& training = recipe.training();
  AddAdvantages(step, recipe.spec().grpo());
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
