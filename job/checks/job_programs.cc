#include "job/checks/job_programs.h"

#include <set>

#include "common/actor_names.h"
#include "common/text.h"
#include "job/files/python_code.h"
#include "job/gangs.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

// A frozen model's name is also the name of a folder, and the start of its groups' names.
absl::Status CheckFrozenNames(const BoundJob& job) {
  std::set<std::string> taken = {
      std::string(kDriverRole), "policy", "critic", "reference", "rollout", "reward", "files"};
  if (job.spec.has_episode()) taken.emplace(kConversationRole);
  for (int i = 0; i < job.spec.frozen_size(); ++i) {
    const std::string& name = job.spec.frozen(i).name();
    const std::string key = absl::StrCat("frozen.", i, ".name");
    if (!RE2::FullMatch(name, R"(\w{1,32})"))
      return job.InvalidKey(key, "must be of at most 32 letters, digits and '_'");
    if (!taken.insert(name).second || name.starts_with("reward_model"))
      return job.InvalidKey(key, "is '", name, "', which is taken");
  }
  return absl::OkStatus();
}

absl::Status CheckWorkers(const BoundJob& job) {
  std::set<std::string> taken = {std::string(kDriverRole)};
  if (HasModel(job.spec)) taken.insert({"policy", "reference", "rollout", "reward"});
  if (job.spec.has_episode()) taken.emplace(kConversationRole);
  for (const RoleSpec& role : ModelRoles(job.spec)) taken.insert(role.name);
  for (int i = 0; i < job.spec.workers_size(); ++i) {
    const v1::JobSpec::Workers& workers = job.spec.workers(i);
    const std::string key = absl::StrCat("workers.", i);
    if (!IsPlainName(workers.name()))
      return job.InvalidKey(key + ".name", "must be of letters, digits, '.', '_' and '-'");
    if (!taken.insert(workers.name()).second)
      return job.InvalidKey(key + ".name", "is '", workers.name(), "', which another gang has");
    if (workers.has_program() && HasPythonDriver(job.spec))
      return job.InvalidKey(key + ".program", "does not go with a driver in Python");
    if (workers.slots() % workers.ranks_together() != 0)
      return job.InvalidKey(key + ".ranks_together", "must divide its ", workers.slots(), " slots");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCustomKeys(const BoundJob& job) {
  if (!job.spec.has_driver()) {
    for (const char* key : {"workers", "frozen", "arguments", "saves_on_request"}) {
      if (job.origins.contains(key)) return job.InvalidKey(key, "needs a `driver` of your own");
    }
    return absl::OkStatus();
  }
  if (HasModel(job.spec) && job.spec.data().train().empty())
    return job.InvalidKey("model", "needs data.train");
  if (!HasModel(job.spec) && HasCritic(job.spec))
    return job.InvalidKey("algorithm", "needs a `model`");
  for (const char* key :
       {"data.train", "data.validation", "reward", "episode", "frozen", "epochs", "time_limit"}) {
    if (!HasModel(job.spec) && job.origins.contains(key))
      return job.InvalidKey(key, "needs a `model`");
  }
  RH_TRY(CheckFrozenNames(job));
  return CheckWorkers(job);
}

std::map<std::string, std::string> ProgramsOf(const v1::JobSpec& job) {
  std::map<std::string, std::string> programs;
  if (job.has_driver() && !HasPythonDriver(job)) programs["driver"] = job.driver();
  for (int i = 0; i < job.workers_size(); ++i) {
    if (job.workers(i).has_program())
      programs[absl::StrCat("workers.", i, ".program")] = job.workers(i).program();
  }
  return programs;
}

}  // namespace rankherd
