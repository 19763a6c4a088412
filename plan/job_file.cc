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
#include "plan/job_layout.h"
#include "plan/job_programs.h"
#include "plan/job_recipe.h"

namespace rankherd {
namespace {

// Settings with which a run can go on, though not as its user may expect.
std::vector<std::string> Warnings(const BoundJob& job) {
  std::vector<std::string> warnings;
  if (job.spec.policy().parallel().sp() && job.spec.policy().parallel().tp() == 1) {
    warnings.push_back(absl::StrCat(job.OriginOf("policy.parallel.sp"),
                                    ": policy.parallel.sp has no effect without tp"));
  }
  if (job.spec.grpo().samples_per_prompt() == 1 && !job.spec.has_driver()) {
    warnings.push_back(absl::StrCat(job.OriginOf("grpo.samples_per_prompt"),
                                    ": with one sample for each prompt, every advantage is 0"));
  }
  return warnings;
}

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
      return job.InvalidKey(key, "is not a variable's name");
    if (value.has_null_value()) {
      const char* forwarded = std::getenv(name.c_str());
      if (forwarded == nullptr)
        return job.InvalidKey(key, "is to be forwarded, but is not set here");
      env[name] = forwarded;
    } else if (value.has_string_value()) {
      env[name] = value.string_value();
      if (NamesSecret(name)) value.set_null_value(google::protobuf::NULL_VALUE);
    } else {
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
    return job.InvalidKey("epochs",
                          "and steps are both set; keep one (an override can say steps=null)");
  }
  if (!spec.has_steps() && !spec.has_epochs()) spec.set_steps(100);
  RH_TRY(CheckCustomKeys(job));
  RH_TRY(ResolveRecipe(job));
  RH_TRY(ResolveLayout(job));
  RH_TRY(CheckScheduling(job));
  RH_ASSIGN(auto env, ExtractEnvironment(job));
  return JobFile{.spec = spec,
                 .env = std::move(env),
                 .warnings = Warnings(job),
                 .written_files = WrittenFiles(root, spec)};
}

}  // namespace rankherd
