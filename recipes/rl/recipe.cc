#include "recipes/rl/recipe.h"

#include <algorithm>
#include <map>
#include <utility>

#include "recipes/rl/aggregation.h"
#include "recipes/rl/metrics.h"
#include "recipes/rl/sample_lines.h"
#include "recipes/rl/sampled_tokens.h"
#include "recipes/rl/validation.h"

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

}  // namespace

RlRecipe::RlRecipe(Training& training)
    : training_(training),
      spec_(training.spec()),
      pipeline_(training),
      collector_(training, pipeline_),
      reporter_(training),
      monitor_(spec_) {}

absl::Status RlRecipe::Run(const std::function<absl::Status(Step&)>& learn) {
  return training_.Run(
      {.step = [&](int step) { return RunStep(step, learn); },
       .validate = [&](int step) { return Validate(training_, collector_, pipeline_, step); }});
}

absl::StatusOr<StepResult> RlRecipe::RunStep(int number,
                                             const std::function<absl::Status(Step&)>& learn) {
  const Policy& policy = training_.policy();
  Step step = {.number = number, .weight_version = policy.version(), .lr = policy.scheduled_lr()};
  RH_TRY(collector_.Fill(step));
  RH_TRY(learn(step));

  StepResult result = {.metrics = StepMetrics(step, spec_), .tokens = CountTokens(step)};
  if (spec_.log().samples()) {
    RH_ASSIGN(result.samples, SampleLines(step, training_));
  }
  RH_ASSIGN(result.few_samples, FewSampleLines(step, training_));
  RH_ASSIGN(result.report, reporter_.Report(step, result.metrics));
  result.warnings = monitor_.Check(step, result.metrics);
  ExplainLackOfUpdate(step, result);
  return result;
}

std::vector<Sequence> RlRecipe::Sequences(const Step& step, std::span<const Sample> samples) const {
  const UpdateSize size = SizeOf(samples, spec_);
  Aggregation& weight_of = Choose(Aggregations(), spec_.grpo().loss());
  const bool has_own_objective = spec_.grpo().objective().find(':') != std::string::npos;
  std::map<int, SharedPrefix> prefixes;
  std::vector<Sequence> sequences;
  for (const Sample& sample : samples) {
    SharedPrefix& prefix = prefixes[sample.completion.prompt];
    if (prefix == nullptr) prefix = PrefixOf(step.PromptOf(sample));
    const double weight = sample.has_loss() ? weight_of(sample.length(), size) : 0;
    std::vector<Sequence> own = BareSequences(sample, prefix);
    const auto fill = [&](std::vector<float> Sequence::* field, const std::vector<float>& values) {
      TokenLogProbs lists = Scattered(values, own);
      for (size_t i = 0; i < own.size(); ++i) own[i].*field = std::move(lists[i]);
    };
    fill(&Sequence::weights, std::vector(sample.length(), static_cast<float>(weight)));
    fill(&Sequence::advantages,
         sample.token_advantages.empty()
             ? std::vector(sample.length(), static_cast<float>(sample.advantage))
             : sample.token_advantages);
    fill(&Sequence::old_logprobs, sample.old_logprobs);
    fill(&Sequence::ref_logprobs, sample.ref_logprobs);
    fill(&Sequence::old_values, sample.values);
    fill(&Sequence::returns, sample.returns);
    if (spec_.grpo().has_importance_cap() || has_own_objective)
      fill(&Sequence::rollout_logprobs, sample.completion.logprobs);
    std::ranges::move(own, std::back_inserter(sequences));
  }
  return sequences;
}

absl::Status RlRecipe::Store(const Future<TokenLogProbs>& call, Step& step,
                             std::vector<float> Sample::* field) {
  RH_ASSIGN(const TokenLogProbs lists, Await(call));
  Gather(lists, step.trained(), field);
  return absl::OkStatus();
}

absl::Status RlRecipe::AddReferenceLogProbs(Step& step) {
  RH_TRY(training_.EnterPhase("reference", "ref"));
  if (training_.reference() == nullptr || !HasTokens(step.trained())) return absl::OkStatus();
  return Store(training_.reference()->LogProbs(Sequences(step, step.trained()),
                                               spec_.rollout().temperature()),
               step, &Sample::ref_logprobs);
}

absl::Status RlRecipe::AddOldLogProbs(Step& step, bool needed_now) {
  RH_TRY(training_.EnterPhase(kTrainPhase, "old_log_prob"));
  if (step.trained().size() <= (needed_now ? 0 : MiniBatchSamples()) || !HasTokens(step.trained()))
    return absl::OkStatus();
  return Store(
      training_.policy().LogProbs(Sequences(step, step.trained()), spec_.rollout().temperature()),
      step, &Sample::old_logprobs);
}

size_t RlRecipe::MiniBatchSamples() const {
  const size_t prompts = spec_.grpo().has_mini_batch_prompts() ? spec_.grpo().mini_batch_prompts()
                                                               : spec_.data().prompts_per_step();
  return prompts * spec_.grpo().samples_per_prompt();
}

std::vector<std::span<Sample>> RlRecipe::MiniBatches(Step& step) const {
  std::vector<std::span<Sample>> mini_batches;
  for (int epoch = 0; epoch < std::max(1, spec_.grpo().update_epochs()); ++epoch) {
    for (std::span<Sample> rest = step.trained(); !rest.empty();) {
      const size_t count = std::min(MiniBatchSamples(), rest.size());
      // If no sample has a loss, the update is skipped. There would be no policy gradient, and only
      // AdamW's momentum would move the weights.
      if (std::ranges::any_of(rest.first(count), &Sample::has_loss))
        mini_batches.push_back(rest.first(count));
      rest = rest.subspan(count);
    }
  }
  return mini_batches;
}

Loss RlRecipe::PolicyLoss() const {
  const v1::JobSpec::Grpo& grpo = spec_.grpo();
  return {.temperature = spec_.rollout().temperature(),
          .objective = grpo.objective(),
          .clip_low = grpo.clip_low(),
          .clip_high = grpo.clip_high(),
          .dual_clip = grpo.dual_clip(),
          .kl_coef = grpo.kl_coef(),
          .entropy_coef = grpo.entropy_coef(),
          .importance_cap = grpo.importance_cap()};
}

absl::Status RlRecipe::UpdatePolicy(const Future<BackwardResult>& backward, Step& step,
                                    std::span<Sample> mini_batch) {
  RH_ASSIGN(BackwardResult result, Await(backward));
  RH_ASSIGN(const UpdateResult update, training_.policy().Update());
  const TokenLogProbs logprobs = std::exchange(result.logprobs, {});
  if (std::ranges::all_of(mini_batch, [](const Sample& one) { return one.old_logprobs.empty(); }))
    Gather(logprobs, mini_batch, &Sample::old_logprobs);
  step.updates.push_back({std::move(result), update});
  return absl::OkStatus();
}

}  // namespace rankherd
