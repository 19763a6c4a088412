#include "job/job_file.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "batch/stop_strings.h"
#include "common/file.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "job/checks/job_layout.h"
#include "job/checks/job_lora.h"
#include "job/checks/job_programs.h"
#include "job/checks/job_recipe.h"
#include "job/checks/job_warnings.h"
#include "job/gangs.h"
#include "job/job_secrets.h"
#include "job/job_yaml.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

constexpr auto kServingKeys = std::to_array<std::string_view>(
    {"name", "device", "precision", "env", "rollout", "data.chat_template",
     "data.chat_template_kwargs", "data.system_prompt", "data.max_prompt_tokens", "data.min_pixels",
     "data.max_pixels", "policy.lora.adapter", "recovery.max_restarts", "timeouts"});

absl::Status CheckScheduling(const BoundJob& job) {
  for (const auto& [name, value] : job.spec.scheduling().labels().fields()) {
    if (!IsPlainName(name) || !IsPlainName(value.string_value())) {
      return job.InvalidKey(absl::StrCat("scheduling.labels.", name),
                            "must have a name and a value of letters, digits, '.', '_' and '-'");
    }
  }
  for (const GangPlan& gang : PlanGangs(job.spec)) {
    if (gang.size % gang.together == 0) continue;
    return job.InvalidKey("scheduling.ranks_together", "must divide the ", gang.size, " ranks of ",
                          gang.roles.front());
  }
  return absl::OkStatus();
}

// Returns the variables under `env` that are not secrets.
absl::StatusOr<std::map<std::string, std::string>> PlainVariables(const BoundJob& job) {
  std::map<std::string, std::string> env;
  for (const auto& [name, value] : job.spec.env().fields()) {
    const std::string key = absl::StrCat("env.", name);
    if (name.empty() || absl::StrContains(name, '='))
      return job.InvalidKey(key, "is not a variable's name");
    if (value.has_string_value()) {
      env[name] = value.string_value();
      if (name != kLogLevelVariable) continue;
      if (const absl::StatusOr<LogLevel> level = ParseLogLevel(env[name]); !level.ok())
        return job.InvalidKey(key, level.status().message());
    } else if (!value.has_null_value()) {
      return job.InvalidKey(key, "must be text, or null to forward it");
    }
  }
  return env;
}

std::map<std::string, std::string> WrittenFiles(const Setting& root, const v1::JobSpec& spec) {
  std::map<std::string, std::string> written;
  for (int i = 0; i < spec.files_size(); ++i) {
    const Setting& files = *root.Find("files");
    written[files.children.empty() ? files.scalar : files.children[i].scalar] = spec.files(i);
  }
  return written;
}

absl::StatusOr<Setting> ParseJobFile(const fs::path& path, const std::string& text) {
  return ParseSettings(text, path.string(), fs::absolute(path).parent_path());
}

absl::StatusOr<std::string> ReadJobFile(const fs::path& path) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path.string());
  absl::StatusOr<std::string> text = ReadFile(path, kMaxJobFileBytes);
  return text.ok() ? text : Invalid(text.status().message());
}

// If the file has whitespace that YAML does not accept, puts that hint in front of `refusal`. Such
// a character otherwise causes a confusing syntax error, or an unknown key that looks correct.
absl::Status WithWhitespaceHint(const absl::Status& refusal, const fs::path& path,
                                const std::string& text) {
  const std::optional<std::string> blank = FindBadWhitespace(text, path.string());
  const bool is_of_file = refusal.message().starts_with(path.string());
  const bool names_it = absl::StrContains(refusal.message(), "U+00A0");
  return blank && is_of_file && !names_it ? Invalid(*blank, " (", refusal.message(), ")") : refusal;
}

// A job that is only evaluated needs no training data, so it gets a placeholder.
absl::Status RequireValidation(Setting& root) {
  const Setting* validation = root.At("data.validation");
  if (validation == nullptr || validation->kind == Setting::Kind::kNull)
    return Invalid("`eval` scores the job's data.validation, which is not set");
  const Setting* train = root.At("data.train");
  if (train != nullptr && train->kind != Setting::Kind::kNull) return absl::OkStatus();
  return ApplyOverride(root, "data.train=/dev/null");
}

void KeepOnlyValidation(v1::JobSpec& spec) {
  spec.set_algorithm("grpo");
  spec.clear_driver();
  spec.clear_workers();
  spec.clear_frozen();
  spec.clear_time_limit();
  spec.mutable_validation()->set_before_training(true);
  v1::JobSpec::Data& data = *spec.mutable_data();
  data.clear_train();
  data.clear_more_train();
  data.set_prompts_per_step(1);
  v1::JobSpec::Grpo& grpo = *spec.mutable_grpo();
  grpo.set_kl_coef(0);
  grpo.set_advantage("grpo");
  grpo.set_objective("ppo");
  grpo.clear_mini_batch_prompts();
  spec.mutable_rollout()->set_max_staleness(0);
  spec.mutable_recovery()->set_snapshots(false);
  spec.mutable_checkpoint()->set_every(0);
  spec.mutable_checkpoint()->clear_interval();
  spec.mutable_log()->clear_wandb();
  spec.mutable_log()->clear_trace_step();
}

absl::StatusOr<JobFile> Load(const fs::path& path, const std::vector<std::string>& assignments,
                             const Overrides& carried, bool evaluates) {
  RH_ASSIGN(const std::string text, ReadJobFile(path));
  absl::StatusOr<Setting> root = ParseJobFile(path, text);
  if (!root.ok()) return WithWhitespaceHint(root.status(), path, text);
  RH_TRY(ApplyOverrides(*root, carried, assignments));
  if (evaluates) RH_TRY(RequireValidation(*root));
  JobFile file;
  RH_ASSIGN(file.secrets, ExtractSecrets(*root));
  file.overrides = RecordOf(*root, carried, assignments);
  absl::StatusOr<BoundJob> job = BindJob(*root);
  if (!job.ok()) return WithWhitespaceHint(job.status(), path, text);
  v1::JobSpec& spec = job->spec;
  if (!spec.has_name()) spec.set_name(path.stem().string());
  if (evaluates) spec.set_name(spec.name() + "-eval");
  if (spec.has_steps() && spec.has_epochs()) {
    return job->InvalidKey("epochs",
                           "and steps are both set; keep one (an override can say steps=null)");
  }
  if (!spec.has_steps() && !spec.has_epochs())
    IsSupervised(spec) ? spec.set_epochs(1) : spec.set_steps(100);
  RH_TRY(CheckCustomKeys(*job));
  RH_TRY(ResolveLora(*job));
  RH_TRY(ResolveRecipe(*job));
  OpenLayout(*job);
  const v1::JobSpec written = spec;
  RH_TRY(ResolveLayout(*job));
  RH_TRY(CheckScheduling(*job));
  RH_ASSIGN(file.env, PlainVariables(*job));
  file.spec = spec;
  file.yaml = ToYaml(WithOpenLayout(spec, written));
  file.warnings = WarningsAbout(*job);
  file.written_files = WrittenFiles(*root, spec);
  return file;
}

}  // namespace

absl::StatusOr<JobFile> LoadJobFile(const fs::path& path,
                                    const std::vector<std::string>& assignments,
                                    const Overrides& carried) {
  return Load(path, assignments, carried, /*evaluates=*/false);
}

absl::StatusOr<JobFile> LoadEvaluationJob(const fs::path& path,
                                          const std::vector<std::string>& assignments) {
  RH_ASSIGN(JobFile file, Load(path, assignments, {}, /*evaluates=*/true));
  if (IsSupervised(file.spec) || (file.spec.reward().empty() && !file.spec.has_episode()))
    return Invalid("`eval` needs a job with a `reward`; name the model to score in its `model`");
  if (file.spec.has_driver())
    file.warnings.emplace_back("`eval` does not run the job's driver, but the built-in validation");
  KeepOnlyValidation(file.spec);
  return file;
}

absl::StatusOr<JobFile> LoadServingJob(Setting root, const std::vector<std::string>& assignments) {
  for (const std::string_view assignment : assignments) {
    const std::string_view key = assignment.substr(0, assignment.find('='));
    if (std::ranges::any_of(kServingKeys, [&](auto section) { return IsWithin(key, section); }))
      continue;
    return Invalid("override '", assignment, "': the keys for serving are ",
                   absl::StrJoin(kServingKeys, ", "));
  }
  // The model's context length is the only default limit.
  RH_TRY(ApplyOverrides(root, {},
                        {"driver=/rankherd-serve", "placement=separate", "grpo.kl_coef=0",
                         absl::StrCat("data.max_prompt_tokens=", kUnlimitedTokens),
                         absl::StrCat("rollout.max_new_tokens=", kUnlimitedTokens)}));
  RH_TRY(ApplyOverrides(root, {}, assignments));
  JobFile file;
  RH_ASSIGN(file.secrets, ExtractSecrets(root));
  RH_ASSIGN(BoundJob job, BindJob(root));
  if (!AreStopStrings(job.spec.rollout().stop()))
    return job.InvalidKey("rollout.stop", "may have ", kStopStringLimits);
  RH_TRY(ResolveLora(job));
  RH_TRY(ResolveLayout(job));
  RH_ASSIGN(file.env, PlainVariables(job));
  file.spec = std::move(job.spec);
  return file;
}

absl::StatusOr<std::string> NameOfJob(const fs::path& path,
                                      const std::vector<std::string>& assignments) {
  RH_ASSIGN(const std::string text, ReadJobFile(path));
  absl::StatusOr<Setting> root = ParseJobFile(path, text);
  if (!root.ok()) return WithWhitespaceHint(root.status(), path, text);
  RH_TRY(ApplyOverrides(*root, {}, assignments));
  const Setting* name = root->At("name");
  return name != nullptr && !name->scalar.empty() ? name->scalar : path.stem().string();
}

}  // namespace rankherd
