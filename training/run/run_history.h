// RunHistory records which settings trained which steps of a run. It keeps that record in the run
// folder's history.jsonl, history/ and job.yaml.

#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// A map from each dotted job key, such as "optimizer.lr", to its value as YAML text.
using FlatSettings = std::map<std::string, std::string>;

// Flattens a job file into its settings. Returns an empty map if `yaml` is not a valid YAML
// mapping.
FlatSettings FlatSettingsIn(const std::string& yaml);

struct SettingChange {
  std::string Describe() const;

  std::string key;
  std::string before;
  std::string after;
};

std::vector<SettingChange> ChangesBetween(const FlatSettings& before, const FlatSettings& after);

class RunHistory {
 public:
  // Reads the history of the folder `run`, which is empty if the folder holds no run. A run from a
  // release without history.jsonl gets a single period with the settings of its job.yaml.
  explicit RunHistory(fs::path run);

  const std::vector<stored::Period>& periods() const { return periods_; }
  FlatSettings SettingsOf(const stored::Period& period) const;
  // Returns each `checkpoint.keep_every` above 0 that the run has had.
  std::vector<int> KeepEveryValues() const;

  // Only the owner of the run folder may call Begin() and MakeCurrent(). Both report a failure to
  // write as STORAGE_FAILED.
  //

  // Records that the job's settings apply from `first_step` on. No period is added if the latest
  // one is this job's and already covers that step.
  absl::Status Begin(const std::string& job, const wire::RunRequest& request, int first_step,
                     const std::string& date);
  // Writes the settings that were passed to Begin() to job.yaml. Call this once they have trained a
  // step. If the user has edited job.yaml, the edited file is first moved to history/.
  absl::Status MakeCurrent();

 private:
  absl::Status Append(stored::Period period, const std::string& yaml);

  fs::path run_;
  std::vector<stored::Period> periods_;
  // The settings that were passed to Begin(), until MakeCurrent() has written them to job.yaml.
  std::optional<std::string> pending_yaml_;
};

}  // namespace rankherd
