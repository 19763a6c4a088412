#include "job/checks/job_programs.h"

#include <set>

#include "common/actor_names.h"
#include "common/text.h"
#include "job/gangs.h"

namespace rankherd {
namespace {

absl::Status CheckWorkers(const BoundJob& job) {
  std::set<std::string> taken = {std::string(kDriverRole)};
  if (HasModel(job.spec)) taken.insert({"policy", "reference", "rollout", "reward"});
  for (const RoleSpec& role : ModelRoles(job.spec)) taken.insert(role.name);
  for (int i = 0; i < job.spec.workers_size(); ++i) {
    const v1::JobSpec::Workers& workers = job.spec.workers(i);
    const std::string key = absl::StrCat("workers.", i);
    if (!IsPlainName(workers.name()))
      return job.InvalidKey(key + ".name", "must be of letters, digits, '.', '_' and '-'");
    if (!taken.insert(workers.name()).second)
      return job.InvalidKey(key + ".name", "is '", workers.name(), "', which another gang has");
    if (workers.slots() % workers.ranks_together() != 0)
      return job.InvalidKey(key + ".ranks_together", "must divide its ", workers.slots(), " slots");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCustomKeys(const BoundJob& job) {
  if (!job.spec.has_driver()) {
    for (const char* key : {"workers", "arguments", "saves_on_request"}) {
      if (job.origins.contains(key)) return job.InvalidKey(key, "needs a `driver` of your own");
    }
    return absl::OkStatus();
  }
  if (HasModel(job.spec) && job.spec.data().train().empty())
    return job.InvalidKey("model", "needs data.train");
  if (!HasModel(job.spec) && HasCritic(job.spec))
    return job.InvalidKey("algorithm", "needs a `model`");
  for (const char* key : {"data.train", "data.validation", "reward", "epochs", "time_limit"}) {
    if (!HasModel(job.spec) && job.origins.contains(key))
      return job.InvalidKey(key, "needs a `model`");
  }
  return CheckWorkers(job);
}

std::map<std::string, std::string> ProgramsOf(const v1::JobSpec& job) {
  std::map<std::string, std::string> programs;
  if (job.has_driver()) programs["driver"] = job.driver();
  for (int i = 0; i < job.workers_size(); ++i) {
    if (job.workers(i).has_program())
      programs[absl::StrCat("workers.", i, ".program")] = job.workers(i).program();
  }
  return programs;
}

}  // namespace rankherd
