// This file takes the secrets out of a job's settings, so that stored settings contain none.

#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "job/settings.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Removes the secrets from `root`, and returns them as environment variables by name. A secret
// under `env` is replaced by null. A secret in a reward's `kwargs`, in `arguments` or in
// `log.wandb` is replaced by ${env:NAME}. If a setting already has one of these forms, its value is
// read from this process's environment, and an unset variable is an error.
absl::StatusOr<std::map<std::string, std::string>> ExtractSecrets(Setting& root);

// Returns the values of a job file by their dotted keys. Long values are cut short, and anything
// that looks like a secret is left out.
std::map<std::string, std::string> SettingsToShow(const std::string& yaml);

// Returns the job's secrets from the environment of the calling process, which must be one of the
// job's processes.
std::map<std::string, std::string> SecretsOfThisProcess(const v1::JobSpec& job);

}  // namespace rankherd
