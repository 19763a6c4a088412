#include "job/checks/job_warnings.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "job/files/python_code.h"
#include "job/gangs.h"

namespace rankherd {
namespace {

class Warnings {
 public:
  explicit Warnings(const BoundJob& job) : job_(job) {}

  template <class... Parts>
  void If(bool applies, const std::string& key, const Parts&... parts) {
    if (applies) lines.push_back(absl::StrCat(job_.OriginOf(key), ": ", key, " ", parts...));
  }

  std::vector<std::string> lines;

 private:
  const BoundJob& job_;
};

void CheckLayout(const v1::JobSpec& spec, Warnings& warn) {
  warn.If(spec.policy().parallel().sp() && spec.policy().parallel().tp() == 1, "policy.parallel.sp",
          "has no effect without tp");
  const int zero = spec.rollout().parallel().zero();
  warn.If(zero == 1 || zero == 2, "rollout.parallel.zero", "has an effect only at stage 3");
  warn.If(spec.reference().offload() && !HasReference(spec), "reference.offload",
          "has no effect, since ",
          spec.grpo().kl_coef() == 0 ? "grpo.kl_coef 0"
          : IsSupervised(spec)       ? "sft"
                                     : "policy.lora",
          " starts no reference");
  warn.If(spec.policy().routing_replay() && IsSupervised(spec), "policy.routing_replay",
          "has no effect, since sft starts no rollout");
  const int offered = spec.resources().nodes() * spec.resources().slots_per_node();
  const int used = TotalSlots(spec);
  warn.If(used < offered, "resources", "has ", Count(offered, "slot"), " and the job uses ", used,
          ", so ", offered - used, " would idle");
  warn.If(spec.has_resources() && used > offered, "resources", "has ", Count(offered, "slot"),
          ", and the job's layout takes ", used);
}

// These warnings compare a key with its default instead of testing whether it was written, because
// the job.yaml in a run folder lists every key.
void CheckAlgorithm(const v1::JobSpec& spec, Warnings& warn) {
  const v1::JobSpec::Grpo& grpo = spec.grpo();
  const int prompts = spec.data().prompts_per_step();
  const bool compares = !HasCritic(spec);
  warn.If(compares && grpo.samples_per_prompt() == 1, "grpo.samples_per_prompt",
          "is 1: with one sample for each prompt, every advantage is 0");
  warn.If(grpo.mini_batch_prompts() > prompts, "grpo.mini_batch_prompts", "is ",
          grpo.mini_batch_prompts(), " and data.prompts_per_step is ", prompts,
          ", so each step makes one update of ", Count(prompts, "prompt"));
  warn.If(grpo.objective() != "ppo" && grpo.dual_clip() != 3, "grpo.dual_clip",
          "has no effect with the objective ", grpo.objective());
  warn.If(grpo.overlong_buffer() == 0 && grpo.overlong_penalty() != 1, "grpo.overlong_penalty",
          "has no effect without grpo.overlong_buffer");
  warn.If(spec.rollout().top_k() == 1, "rollout.top_k",
          "is 1, so the responses to a prompt are all alike, and every advantage is 0");
  warn.If(spec.rollout().min_p() == 1, "rollout.min_p",
          "is 1, so the responses to a prompt are all alike, and every advantage is 0");
  warn.If(
      spec.data().chat_template() == "none" && !spec.data().chat_template_kwargs().fields().empty(),
      "data.chat_template_kwargs", "has no effect while data.chat_template is none");
  const v1::JobSpec::Validation& validation = spec.validation();
  warn.If(validation.samples() > 1 && validation.temperature() == 0, "validation.samples",
          "draws the same response ", validation.samples(), " times at validation.temperature 0");
  warn.If(!spec.data().has_validation() && validation.temperature() > 0, "validation.temperature",
          "has no effect without data.validation");
}

void CheckCritic(const v1::JobSpec& spec, Warnings& warn) {
  const v1::JobSpec::Ppo& ppo = spec.ppo();
  const v1::JobSpec::Critic& critic = spec.critic();
  if (!HasCritic(spec)) {
    warn.If(critic.has_model() || critic.has_parallel() || critic.lr() != 1e-5, "critic",
            "has no effect without `algorithm: ppo`");
    warn.If(ppo.gamma() != 1 || ppo.lam() != 1 || ppo.value_clip() != 0.5 || ppo.kl_in_reward(),
            "ppo", "has no effect without `algorithm: ppo`");
    return;
  }
  warn.If(spec.grpo().advantage() != "grpo", "grpo.advantage",
          "has no effect, since PPO's advantages come from its critic");
  warn.If(ppo.kl_in_reward() && !HasKlTerm(spec), "ppo.kl_in_reward",
          "has no effect while grpo.kl_coef is 0");
  warn.If(critic.lr() == 0, "critic.lr", "is 0, so the critic will not learn");
}

void CheckSchedule(const v1::JobSpec& spec, Warnings& warn) {
  const v1::JobSpec::Optimizer& optimizer = spec.optimizer();
  warn.If(optimizer.lr() == 0, "optimizer.lr", "is 0, so the weights will not change");
  warn.If(optimizer.min_lr_ratio() > 0 && optimizer.schedule() == "constant",
          "optimizer.min_lr_ratio", "has no effect while optimizer.schedule is constant");
  warn.If(spec.has_steps() && optimizer.warmup_steps() >= spec.steps(), "optimizer.warmup_steps",
          "is ", optimizer.warmup_steps(), ", so the rate does not reach optimizer.lr in ",
          Count(spec.steps(), "step"));
  warn.If(spec.checkpoint().keep_every() > 0 && !SavesCheckpoints(spec), "checkpoint.keep_every",
          "has no effect while checkpoints are off");
}

}  // namespace

std::vector<std::string> WarningsAbout(const BoundJob& job) {
  Warnings warn(job);
  CheckLayout(job.spec, warn);
  if (!job.spec.has_driver() && !IsSupervised(job.spec)) CheckAlgorithm(job.spec, warn);
  warn.If(HasPythonDriver(job.spec) && job.spec.grpo().advantage() != "grpo", "grpo.advantage",
          "has no effect, since a driver in Python computes its own advantages");
  CheckCritic(job.spec, warn);
  CheckSchedule(job.spec, warn);
  return std::move(warn.lines);
}

}  // namespace rankherd
