#include "job/wire_settings.h"

#include "job/schema/free_form.h"

namespace rankherd {

wire::Submission::Timeouts SubmittedTimeouts(const v1::JobSpec& job) {
  wire::Submission::Timeouts timeouts;
  *timeouts.mutable_progress() = job.timeouts().progress();
  *timeouts.mutable_frozen() = job.timeouts().frozen();
  *timeouts.mutable_node() = job.timeouts().node();
  *timeouts.mutable_io() = job.timeouts().io();
  *timeouts.mutable_startup() = job.timeouts().startup();
  *timeouts.mutable_schedule() = job.timeouts().schedule();
  return timeouts;
}

wire::AdamWSettings AdamWSettingsOf(const v1::JobSpec& job) {
  wire::AdamWSettings settings;
  settings.set_lr(job.optimizer().lr());
  settings.set_weight_decay(job.optimizer().weight_decay());
  settings.set_grad_clip(job.optimizer().grad_clip());
  *settings.mutable_betas() = job.optimizer().betas();
  // A job that was queued before this key existed has 0 in it.
  if (job.optimizer().eps() > 0) settings.set_eps(job.optimizer().eps());
  return settings;
}

wire::RewardTerm TermOf(const v1::JobSpec::Reward& reward) {
  wire::RewardTerm term;
  if (reward.has_builtin()) term.set_builtin(reward.builtin());
  if (reward.has_python()) term.set_python(reward.python());
  if (reward.has_pattern()) term.set_pattern(reward.pattern());
  if (reward.has_failure_score()) term.set_failure_score(reward.failure_score());
  term.set_name(reward.name());
  term.set_weight(reward.weight());
  term.set_strict(reward.strict());
  term.set_workers(reward.workers());
  term.set_concurrency(reward.concurrency());
  term.set_max_failures(reward.max_failures());
  *term.mutable_timeout() = reward.timeout();
  term.set_kwargs_json(FreeFormJson(reward, "kwargs"));
  return term;
}

}  // namespace rankherd
