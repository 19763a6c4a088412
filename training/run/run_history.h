// A run's record of which settings trained which steps: history.jsonl, history/ and job.yaml.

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

// Each value is YAML, under its dotted key.
using FlatSettings = std::map<std::string, std::string>;

// Returns nothing for text that is no YAML.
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
  // A folder that holds no run has an empty one. A run that an earlier release has made gets one
  // period, with the settings of its job.yaml.
  explicit RunHistory(fs::path run);

  const std::vector<stored::Period>& periods() const { return periods_; }
  FlatSettings SettingsOf(const stored::Period& period) const;
  // Returns each `checkpoint.keep_every` above 0 that the run has had.
  std::vector<int> KeepEveryValues() const;

  // The rest are for the run's owner. Failures are STORAGE_FAILED.

  // Says that the job's settings apply from that step on. It does nothing if the job has said so.
  absl::Status Begin(const std::string& job, const wire::RunRequest& request, int first_step,
                     const std::string& date);
  // Puts them in job.yaml, which is due once they have trained a step. One that the user has edited
  // moves to history/.
  absl::Status MakeCurrent();

 private:
  absl::Status Append(stored::Period period, const std::string& yaml);

  fs::path run_;
  std::vector<stored::Period> periods_;
  // Until it is in job.yaml.
  std::optional<std::string> pending_yaml_;
};

}  // namespace rankherd
