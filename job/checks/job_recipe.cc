#include "job/checks/job_recipe.h"

#include <algorithm>
#include <array>
#include <limits>

#include "batch/stop_strings.h"
#include "common/text.h"
#include "job/files/data_files.h"
#include "job/gangs.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

constexpr double kStaleImportanceCap = 2;
constexpr int kCheckpointIntervalSeconds = 30 * 60;

absl::Status ResolveData(BoundJob& job) {
  const v1::JobSpec::Data& data = job.spec.data();
  if (job.spec.validation().every() > 0 && !data.has_validation())
    return job.InvalidKey("validation.every", "needs data.validation");
  if (job.spec.validation().before_training() && !data.has_validation())
    return job.InvalidKey("validation.before_training", "needs data.validation");
  if (job.spec.checkpoint().keep_best() > 0 && (!data.has_validation() || IsSupervised(job.spec)))
    return job.InvalidKey("checkpoint.keep_best", "needs rewards on data.validation");
  if (data.has_system_prompt() && data.chat_template() == "none")
    return job.InvalidKey("data.system_prompt", "needs a chat template, which is set to none");
  if (data.has_max_pixels() && data.min_pixels() > data.max_pixels())
    return job.InvalidKey("data.min_pixels", "must be at most data.max_pixels");
  return ExpandDataFiles(job.spec);
}

absl::Status CheckReward(const BoundJob& job, int index) {
  const v1::JobSpec::Reward& term = job.spec.reward(index);
  const std::string key = absl::StrCat("reward.", index);
  if (std::ranges::count(std::array{term.has_builtin(), term.has_python(), term.has_model()},
                         true) != 1) {
    return job.InvalidKey(key, "needs exactly one of `builtin`, `python` and `model`");
  }
  if (!term.has_model() &&
      (term.has_parallel() || term.has_micro_batch_tokens() || term.has_offload())) {
    return job.InvalidKey(key,
                          "has no `model`, which parallel, micro_batch_tokens and offload need");
  }
  if (term.has_name() && !IsPlainName(term.name()))
    return job.InvalidKey(key + ".name", "may have only letters, digits, '.', '_' and '-'");
  if (term.has_name() &&
      std::ranges::count(job.spec.reward(), term.name(), &v1::JobSpec::Reward::name) > 1)
    return job.InvalidKey(key + ".name", "is also the name of another reward");
  if (term.has_pattern() != (term.builtin() == "regex")) {
    return job.InvalidKey(key + ".pattern", "goes with `builtin: regex`, and each needs the other");
  }
  if (term.has_strict() && term.builtin() != "gsm8k") {
    return job.InvalidKey(key + ".strict", "goes only with `builtin: gsm8k`");
  }
  if (!term.has_python() && (term.has_kwargs() || term.has_failure_score() || term.workers() > 1 ||
                             term.max_failures() > 0)) {
    return job.InvalidKey(key, term.has_model() ? "is a model" : "is built in",
                          ", and kwargs, workers, max_failures and failure_score are for `python`");
  }
  if (term.has_failure_score() && term.max_failures() == 0) {
    return job.InvalidKey(key + ".failure_score",
                          "needs max_failures above 0, or the first failure ends the job");
  }
  if (const RE2 pattern(term.pattern(), RE2::Quiet); !pattern.ok()) {
    return job.InvalidKey(key + ".pattern", "is not an RE2 expression: ", pattern.error());
  }
  return absl::OkStatus();
}

absl::Status CheckEpisode(const BoundJob& job) {
  const v1::JobSpec::Episode& episode = job.spec.episode();
  const bool has_tools = !episode.tools().empty() || episode.has_environment();
  if (IsSupervised(job.spec))
    return job.InvalidKey("episode", "does not go with `algorithm: sft`, which generates nothing");
  if (!has_tools && !episode.has_program())
    return job.InvalidKey("episode", "needs `tools`, `environment` or `program`");
  if (has_tools && episode.has_program()) {
    return job.InvalidKey("episode.program",
                          "calls its own tools, and does not go with `tools` or `environment`");
  }
  if (episode.has_failure_score() && episode.max_failures() == 0) {
    return job.InvalidKey("episode.failure_score",
                          "needs max_failures above 0, or the first failure ends the job");
  }
  if (job.spec.data().chat_template() == "none" && has_tools)
    return job.InvalidKey("data.chat_template", "is none, and tools need a chat template");
  if (job.spec.rollout().ignore_eos())
    return job.InvalidKey("rollout.ignore_eos", "would never let a turn of an episode end");
  for (const char* name : {"tools", "continue_final_message"}) {
    if (job.spec.data().chat_template_kwargs().fields().contains(name))
      return job.InvalidKey("data.chat_template_kwargs", "has `", name, "`, which an episode sets");
  }
  return absl::OkStatus();
}

absl::Status CheckOptimizer(const BoundJob& job) {
  const v1::JobSpec::Optimizer& optimizer = job.spec.optimizer();
  if (optimizer.betas_size() != 2 || std::ranges::max(optimizer.betas()) >= 1)
    return job.InvalidKey("optimizer.betas", "must be two numbers below 1, such as [0.9, 0.95]");
  if (optimizer.eps() < std::numeric_limits<float>::min())
    return job.InvalidKey("optimizer.eps", "is so small that fp32 rounds it to 0");
  return absl::OkStatus();
}

absl::Status CheckSupervised(const BoundJob& job) {
  const v1::JobSpec& spec = job.spec;
  if (spec.has_driver())
    return job.InvalidKey("algorithm", "does not go with a `driver` of your own");
  if (!spec.reward().empty())
    return job.InvalidKey("reward", "does not go with `algorithm: sft`, which generates nothing");
  if (!IsColocated(spec))
    return job.InvalidKey("placement", "must be colocated, since sft has only the policy");
  return absl::OkStatus();
}

// Supervised fine-tuning and LoRA each need about ten times the rate of full reinforcement
// learning.
void ResolveLearningRate(BoundJob& job) {
  constexpr std::array kRates = {1e-6, 1e-5, 1e-4};
  if (job.origins.contains("optimizer.lr")) return;
  job.spec.mutable_optimizer()->set_lr(
      kRates.at((IsSupervised(job.spec) ? 1 : 0) + (job.spec.policy().has_lora() ? 1 : 0)));
}

absl::Status ResolveAlgorithm(BoundJob& job) {
  v1::JobSpec& spec = job.spec;
  v1::JobSpec::Grpo& grpo = *spec.mutable_grpo();
  if (grpo.objective() == "gspo" && !job.origins.contains("grpo.loss"))
    grpo.set_loss("seq-mean-token-mean");
  if (grpo.refill_rounds() > 0 && !grpo.drop_equal_groups())
    return job.InvalidKey("grpo.refill_rounds", "needs grpo.drop_equal_groups");
  if (grpo.drop_equal_groups() && grpo.samples_per_prompt() == 1 && !spec.has_driver()) {
    return job.InvalidKey("grpo.drop_equal_groups",
                          "would drop every group, since grpo.samples_per_prompt is 1");
  }
  if (grpo.overlong_buffer() > spec.rollout().max_new_tokens()) {
    return job.InvalidKey("grpo.overlong_buffer",
                          "must be at most rollout.max_new_tokens, which is ",
                          spec.rollout().max_new_tokens());
  }
  if (grpo.mask_truncated() && spec.rollout().ignore_eos() && spec.rollout().stop().empty()) {
    return job.InvalidKey("grpo.mask_truncated",
                          "would mask every response, since rollout.ignore_eos is set");
  }
  if (!AreStopStrings(spec.rollout().stop()))
    return job.InvalidKey("rollout.stop", "may have ", kStopStringLimits);
  if (spec.rollout().max_staleness() > 0) {
    if (IsColocated(spec))
      return job.InvalidKey("rollout.max_staleness", "needs `placement: separate`");
    if (!grpo.has_importance_cap()) grpo.set_importance_cap(kStaleImportanceCap);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveRecipe(BoundJob& job) {
  v1::JobSpec::Checkpoint& checkpoint = *job.spec.mutable_checkpoint();
  if (checkpoint.every() > 0 && !checkpoint.has_interval())
    checkpoint.mutable_interval()->set_seconds(kCheckpointIntervalSeconds);
  if (job.spec.has_episode()) RH_TRY(CheckEpisode(job));
  const bool may_reward_itself = job.spec.has_driver() || job.spec.episode().has_environment() ||
                                 job.spec.episode().has_program();
  if (job.spec.reward().empty() && !may_reward_itself && !IsSupervised(job.spec))
    return Invalid(job.OriginOf(""), ": the key 'reward' is required");
  RH_TRY(ResolveData(job));
  for (int i = 0; i < job.spec.reward_size(); ++i) RH_TRY(CheckReward(job, i));
  RH_TRY(CheckOptimizer(job));
  ResolveLearningRate(job);
  return IsSupervised(job.spec) ? CheckSupervised(job) : ResolveAlgorithm(job);
}

}  // namespace rankherd
