// rankherd-ppo is the driver of `algorithm: ppo`. A critic learns to predict the reward from each
// token on, and its predictions give each token an advantage of its own.
#include "recipes/ppo/gae.h"
#include "recipes/ppo/metrics.h"
#include "recipes/rl/recipe.h"

namespace rankherd {
namespace {

class Ppo {
 public:
  explicit Ppo(RlRecipe& recipe)
      : recipe_(recipe),
        training_(recipe.training()),
        critic_(*training_.critic()),
        settings_(recipe.spec().ppo()),
        penalty_(settings_.kl_in_reward() ? recipe.spec().grpo().kl_coef() : 0) {}

  absl::Status Learn(Step& step) {
    RH_TRY(recipe_.AddReferenceLogProbs(step));
    RH_TRY(training_.EnterPhase("values"));
    if (HasTokens(step.trained())) {
      RH_TRY(recipe_.Store(critic_.Values(recipe_.Sequences(step, step.trained())), step,
                           &Sample::values));
    }
    RH_TRY(recipe_.AddOldLogProbs(step, /*needed_now=*/penalty_ != 0));
    AddGae(step.trained(), {settings_.gamma(), settings_.lam(), penalty_});

    std::vector<CriticUpdate> updates;
    for (const std::span<Sample> mini_batch : recipe_.MiniBatches(step)) {
      RH_ASSIGN(updates.emplace_back(), TrainOn(step, mini_batch));
    }
    step.more_metrics = PpoMetrics(step.trained(), updates, critic_.scheduled_lr(), penalty_ != 0);
    step.more_curves = {{"value loss", "critic/vf_loss"}};
    return absl::OkStatus();
  }

 private:
  // Both gradients are computed before either is applied. So a fault in a backward pass finds both
  // models as the last step left them, and models on different devices work at the same time.
  absl::StatusOr<CriticUpdate> TrainOn(Step& step, std::span<Sample> mini_batch) {
    const std::vector<Sequence> sequences = recipe_.Sequences(step, mini_batch);
    Loss loss = recipe_.PolicyLoss();
    if (settings_.kl_in_reward()) loss.kl_coef = 0;

    RH_TRY(training_.EnterPhase(kTrainPhase, "update_critic"));
    const Future<ValueLossResult> of_critic = critic_.Backward(sequences, settings_.value_clip());
    const Future<BackwardResult> of_policy = training_.policy().Backward(sequences, loss);
    RH_ASSIGN(const ValueLossResult value_loss, recipe_.Await(of_critic));
    RH_TRY(training_.EnterPhase(kTrainPhase, "update_actor"));
    RH_TRY(recipe_.UpdatePolicy(of_policy, step, mini_batch));
    RH_TRY(training_.EnterPhase(kTrainPhase, "update_critic"));
    RH_ASSIGN(const UpdateResult update, critic_.Update());
    return CriticUpdate{value_loss, update};
  }

  RlRecipe& recipe_;
  Training& training_;
  Critic& critic_;
  const v1::JobSpec::Ppo& settings_;
  // The weight of the KL penalty in the reward, which is 0 if the KL term is in the loss.
  const double penalty_;
};

absl::Status RunPpo(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  if (training->critic() == nullptr)
    return absl::InvalidArgumentError("this driver needs `algorithm: ppo`");
  RlRecipe recipe(*training);
  Ppo ppo(recipe);
  return recipe.Run([&](Step& step) { return ppo.Learn(step); });
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunPpo); }
