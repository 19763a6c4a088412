#include "plan/job_file.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "plan/gangs.h"
#include "plan/job_schema.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

template <class... Parts>
absl::Status InvalidKey(const BoundJob& job, const std::string& key, const Parts&... parts) {
  return Invalid(job.OriginOf(key), ": ", key, " ", parts...);
}

// Keys of the job format that this version cannot honour, and without which the result would
// differ.
absl::Status RefuseUnsupported(const BoundJob& job) {
  const v1::JobSpec& spec = job.spec;
  std::vector<std::pair<std::string, bool>> features = {
      {"time_limit", spec.has_time_limit()},
      {"data.validation", spec.data().has_validation()},
      {"validation.every", spec.validation().every() > 0},
      {"policy.offload", spec.policy().offload()},
      {"reference.offload", spec.reference().offload()},
      {"rollout.parallel.tp", spec.rollout().parallel().tp() > 1},
      {"rollout.parallel.zero", spec.rollout().parallel().zero() > 0},
      {"rollout.max_staleness", spec.rollout().max_staleness() > 0},
      {"log.wandb", spec.log().has_wandb()},
  };
  for (const auto& [role, parallel] : {std::pair("policy", &spec.policy().parallel()),
                                       std::pair("reference", &spec.reference().parallel())}) {
    const std::string prefix = absl::StrCat(role, ".parallel.");
    features.insert(features.end(), {{prefix + "tp", parallel->tp() > 1},
                                     {prefix + "cp", parallel->cp() > 1},
                                     {prefix + "pp", parallel->pp() > 1},
                                     {prefix + "ep", parallel->ep() > 1},
                                     {prefix + "sp", parallel->sp()},
                                     {prefix + "zero", parallel->zero() > 0}});
  }
  for (const auto& [key, used] : features) {
    if (used)
      return InvalidKey(job, key, "is not supported by this version; leave it at its default");
  }
  return absl::OkStatus();
}

// Settings with which a run can go on, though not as its user may expect.
std::vector<std::string> Warnings(const BoundJob& job) {
  std::vector<std::string> warnings;
  const auto warn = [&](const std::string& key, bool asked_for, std::string_view lack) {
    if (!asked_for || !job.origins.contains(key)) return;
    warnings.push_back(
        absl::StrCat(job.OriginOf(key), ": ", key, " has no effect; this version ", lack));
  };
  warn("checkpoint", job.spec.checkpoint().every() > 0, "saves only the final model");
  warn("recovery", job.spec.recovery().max_restarts() > 0, "ends a job at its first fault");
  if (job.spec.grpo().samples_per_prompt() == 1) {
    warnings.push_back(absl::StrCat(job.OriginOf("grpo.samples_per_prompt"),
                                    ": with one sample for each prompt, every advantage is 0"));
  }
  return warnings;
}

absl::Status CheckReward(const BoundJob& job, int index) {
  const v1::JobSpec::Reward& term = job.spec.reward(index);
  const std::string key = absl::StrCat("reward.", index);
  if (term.has_builtin() == term.has_python()) {
    return InvalidKey(job, key, "needs either `builtin` or `python`");
  }
  if (term.has_pattern() != (term.builtin() == "regex")) {
    return InvalidKey(job, key + ".pattern",
                      "goes with `builtin: regex`, and each needs the other");
  }
  if (term.has_strict() && term.builtin() != "gsm8k") {
    return InvalidKey(job, key + ".strict", "goes only with `builtin: gsm8k`");
  }
  if (const RE2 pattern(term.pattern(), RE2::Quiet); !pattern.ok()) {
    return InvalidKey(job, key + ".pattern", "is not an RE2 expression: ", pattern.error());
  }
  return absl::OkStatus();
}

absl::Status ResolveLayout(BoundJob& job) {
  v1::JobSpec& spec = job.spec;
  const bool colocated = spec.placement() == "colocated";
  auto& policy = *spec.mutable_policy()->mutable_parallel();
  auto& reference = *spec.mutable_reference();
  const bool own_reference_layout = reference.parallel().has_dp();
  if (!spec.rollout().has_parallel()) spec.mutable_rollout()->mutable_parallel()->set_tp(1);
  auto& rollout = *spec.mutable_rollout()->mutable_parallel();
  if (!rollout.has_dp() && !colocated) rollout.set_dp(1);

  if (!policy.has_dp()) {
    if (!spec.has_resources())
      return InvalidKey(job, "policy.parallel.dp", "is auto, which needs `resources`");
    int slots = spec.resources().nodes() * spec.resources().slots_per_node();
    if (!colocated) {
      slots -= rollout.dp();
      if (spec.grpo().kl_coef() > 0)
        slots = own_reference_layout ? slots - reference.parallel().dp() : slots / 2;
    }
    if (slots < 1) return InvalidKey(job, "resources", "leaves no slot for the policy");
    policy.set_dp(slots);
  }
  if (!rollout.has_dp()) rollout.set_dp(policy.dp());
  if (!own_reference_layout) *reference.mutable_parallel() = policy;
  if (!reference.has_micro_batch_tokens()) {
    reference.set_micro_batch_tokens(spec.policy().micro_batch_tokens());
  }
  for (const auto& [key, dp] : {std::pair("reference.parallel.dp", reference.parallel().dp()),
                                std::pair("rollout.parallel.dp", rollout.dp())}) {
    if (colocated && dp != policy.dp()) {
      return InvalidKey(job, key, "is ", dp, ", but colocated roles share the policy's ",
                        policy.dp(), " workers; leave it unset, or use `placement: separate`");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckScheduling(const BoundJob& job) {
  for (const auto& [name, value] : job.spec.scheduling().labels().fields()) {
    if (!IsPlainName(name) || !IsPlainName(value.string_value())) {
      return InvalidKey(job, absl::StrCat("scheduling.labels.", name),
                        "must have a name and a value of letters, digits, '.', '_' and '-'");
    }
  }
  for (const GangPlan& gang : PlanGangs(job.spec)) {
    if (gang.size % gang.together == 0) continue;
    return InvalidKey(job, "scheduling.ranks_together", "must divide the ", gang.size, " ranks of ",
                      gang.roles.front());
  }
  return absl::OkStatus();
}

bool NamesSecret(const std::string& name) {
  const std::vector<std::string> words = absl::StrSplit(absl::AsciiStrToUpper(name), '_');
  return std::ranges::any_of(words, [](const std::string& word) {
    return word == "TOKEN" || word == "SECRET" || word == "KEY" || word == "PASSWORD";
  });
}

absl::StatusOr<std::map<std::string, std::string>> ExtractEnvironment(BoundJob& job) {
  std::map<std::string, std::string> env;
  for (auto& [name, value] : *job.spec.mutable_env()->mutable_fields()) {
    const std::string key = absl::StrCat("env.", name);
    if (name.empty() || absl::StrContains(name, '='))
      return InvalidKey(job, key, "is not a variable's name");
    if (value.has_null_value()) {
      const char* forwarded = std::getenv(name.c_str());
      if (forwarded == nullptr)
        return InvalidKey(job, key, "is to be forwarded, but is not set here");
      env[name] = forwarded;
    } else if (value.has_string_value()) {
      env[name] = value.string_value();
      if (NamesSecret(name)) value.set_null_value(google::protobuf::NULL_VALUE);
    } else {
      return InvalidKey(job, key, "must be text, or null to forward it");
    }
  }
  return env;
}

}  // namespace

std::map<std::string, std::string> JobFile::Secrets() const {
  std::map<std::string, std::string> secrets = env;
  std::erase_if(secrets, [&](const auto& variable) {
    return !spec.env().fields().at(variable.first).has_null_value();
  });
  return secrets;
}

absl::StatusOr<JobFile> LoadJobFile(const fs::path& path,
                                    const std::vector<std::string>& overrides) {
  const absl::StatusOr<std::string> text = ReadFile(path, kMaxJobFileBytes);
  if (!text.ok()) return Invalid(text.status().message());
  RH_ASSIGN(Setting root, ParseSettings(*text, path.string(), fs::absolute(path).parent_path()));
  for (const std::string& assignment : overrides) RH_TRY(ApplyOverride(root, assignment));
  RH_ASSIGN(BoundJob job, BindJob(root));

  v1::JobSpec& spec = job.spec;
  if (!spec.has_name()) spec.set_name(path.stem().string());
  if (spec.has_steps() && spec.has_epochs()) {
    return InvalidKey(job, "epochs",
                      "and steps are both set; keep one (an override can say steps=null)");
  }
  if (!spec.has_steps() && !spec.has_epochs()) spec.set_steps(100);
  RH_TRY(RefuseUnsupported(job));
  for (int i = 0; i < spec.reward_size(); ++i) RH_TRY(CheckReward(job, i));
  RH_TRY(ResolveLayout(job));
  RH_TRY(CheckScheduling(job));
  RH_ASSIGN(auto env, ExtractEnvironment(job));
  return JobFile{.spec = spec, .env = std::move(env), .warnings = Warnings(job)};
}

}  // namespace rankherd
