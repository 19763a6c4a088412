#include "recipes/grpo/trainer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "recipes/grpo/advantage.h"
#include "recipes/grpo/aggregation.h"
#include "recipes/grpo/metrics.h"

namespace rankherd {
namespace {

UpdateSize SizeOf(std::span<const Sample> samples, const v1::JobSpec& spec) {
  UpdateSize size = {.horizon = static_cast<double>(spec.rollout().max_new_tokens())};
  for (const Sample& sample : samples) {
    if (!sample.has_loss()) continue;
    size.responses += 1;
    size.tokens += sample.length();
  }
  return size;
}

std::vector<Sequence> WeightedSequences(const Step& step, std::span<const Sample> samples,
                                        const v1::JobSpec& spec) {
  const UpdateSize size = SizeOf(samples, spec);
  Aggregation& weight_of = Choose(Aggregations(), spec.grpo().loss());
  std::map<int, SharedPrefix> prefixes;
  std::vector<Sequence> sequences;
  for (const Sample& sample : samples) {
    SharedPrefix& prefix = prefixes[sample.completion.prompt];
    if (prefix == nullptr) prefix = PrefixOf(step.PromptOf(sample));
    const double weight = sample.has_loss() ? weight_of(sample.length(), size) : 0;
    sequences.push_back(
        {.prefix = prefix,
         .tokens = sample.completion.tokens,
         .weights = std::vector(sample.length(), static_cast<float>(weight)),
         .advantages = std::vector(sample.length(), static_cast<float>(sample.advantage)),
         .old_logprobs = sample.old_logprobs,
         .ref_logprobs = sample.ref_logprobs});
    if (spec.grpo().has_importance_cap())
      sequences.back().rollout_logprobs = sample.completion.logprobs;
  }
  return sequences;
}

Loss LossOf(const v1::JobSpec& spec) {
  const v1::JobSpec::Grpo& grpo = spec.grpo();
  return {.temperature = spec.rollout().temperature(),
          .objective = grpo.objective(),
          .clip_low = grpo.clip_low(),
          .clip_high = grpo.clip_high(),
          .dual_clip = grpo.dual_clip(),
          .kl_coef = grpo.kl_coef(),
          .entropy_coef = grpo.entropy_coef(),
          .importance_cap = grpo.importance_cap()};
}

void Store(TokenLogProbs logprobs, std::span<Sample> samples, std::vector<float> Sample::* field) {
  for (size_t i = 0; i < samples.size(); ++i) samples[i].*field = std::move(logprobs[i]);
}

}  // namespace

absl::StatusOr<StepResult> Trainer::RunStep(int number) {
  Policy& policy = training_.policy();
  Step step = {.number = number, .weight_version = policy.version(), .lr = policy.scheduled_lr()};
  RH_TRY(collector_.Fill(step));
  AddAdvantages(step);

  RH_TRY(training_.EnterPhase("reference", "ref"));
  if (training_.reference() != nullptr && !step.trained().empty())
    RH_TRY(AddLogProbs(step, *training_.reference(), &Sample::ref_logprobs));
  RH_TRY(training_.EnterPhase(kTrainPhase, "old_log_prob"));
  // The old log-probs need a separate forward pass only if there are several mini-batches. With one
  // mini-batch, the first training forward pass provides them.
  if (step.trained().size() > MiniBatchSamples())
    RH_TRY(AddLogProbs(step, policy, &Sample::old_logprobs));
  RH_TRY(training_.EnterPhase(kTrainPhase, "update_actor"));
  RH_TRY(Train(step));

  StepResult result = {.metrics = StepMetrics(step, spec_), .tokens = CountTokens(step)};
  if (spec_.log().samples()) result.samples = SampleLines(step, spec_);
  RH_ASSIGN(result.report, reporter_.Report(step, result.metrics));
  result.warnings = monitor_.Check(step, result.metrics);
  ExplainLackOfUpdate(step, result);
  return result;
}

void Trainer::AddAdvantages(Step& step) const {
  const size_t group_size = spec_.grpo().samples_per_prompt();
  for (std::span<Sample> rest = step.trained(); !rest.empty(); rest = rest.subspan(group_size)) {
    const std::vector<double> advantages =
        GroupAdvantages(RewardsOf(rest.first(group_size)), spec_.grpo().advantage());
    for (size_t i = 0; i < group_size; ++i) rest[i].advantage = advantages[i];
  }
}

template <class Model>
absl::Status Trainer::AddLogProbs(Step& step, Model& model, std::vector<float> Sample::* field) {
  RH_ASSIGN(TokenLogProbs logprobs,
            pipeline_.Await(model.LogProbs(WeightedSequences(step, step.trained(), spec_),
                                           spec_.rollout().temperature())));
  Store(std::move(logprobs), step.trained(), field);
  return absl::OkStatus();
}

size_t Trainer::MiniBatchSamples() const {
  const size_t prompts = spec_.grpo().has_mini_batch_prompts() ? spec_.grpo().mini_batch_prompts()
                                                               : spec_.data().prompts_per_step();
  return prompts * spec_.grpo().samples_per_prompt();
}

absl::Status Trainer::Train(Step& step) {
  for (int epoch = 0; epoch < std::max(1, spec_.grpo().update_epochs()); ++epoch) {
    for (std::span<Sample> rest = step.trained(); !rest.empty();) {
      const size_t count = std::min(MiniBatchSamples(), rest.size());
      // If no sample has a loss, the update is skipped. There would be no policy gradient, and only
      // AdamW's momentum would move the weights.
      if (std::ranges::any_of(rest.first(count), &Sample::has_loss))
        RH_TRY(TrainOn(step, rest.first(count)));
      rest = rest.subspan(count);
    }
  }
  return absl::OkStatus();
}

absl::Status Trainer::TrainOn(Step& step, std::span<Sample> mini_batch) {
  Policy& policy = training_.policy();
  RH_ASSIGN(
      BackwardResult backward,
      pipeline_.Await(policy.Backward(WeightedSequences(step, mini_batch, spec_), LossOf(spec_))));
  RH_ASSIGN(const UpdateResult update, policy.Update());
  TokenLogProbs logprobs = std::exchange(backward.logprobs, {});
  if (mini_batch.front().old_logprobs.empty())
    Store(std::move(logprobs), mini_batch, &Sample::old_logprobs);
  step.updates.push_back({std::move(backward), update});
  return absl::OkStatus();
}

}  // namespace rankherd
