// Takes the secrets out of a job's settings, so that whatever stores the settings has none.

#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "job/settings.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Returns the variables that hold the secrets, by name. A secret under `env` is left as null. One
// in a reward's `kwargs`, in `arguments` or in `log.wandb` is left as ${env:NAME}. Where the
// settings already have either form, the value comes from this process's environment.
absl::StatusOr<std::map<std::string, std::string>> ExtractSecrets(Setting& root);

// Returns the secrets that a process of this job has in its environment.
std::map<std::string, std::string> SecretsOfThisProcess(const v1::JobSpec& job);

}  // namespace rankherd
