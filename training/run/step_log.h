// Where the record of each step goes: the run folder's lines, TensorBoard and Weights & Biases.
//
// Lines that cannot be written are held and tried again, within checkpoint.max_retries. A tracker
// that fails is given up with a warning, since the lines have all that it would.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/redactor.h"
#include "job/job_secrets.h"
#include "rankherd/driver.h"
#include "training/run/tensorboard.h"
#include "training/run/wandb.h"

namespace rankherd {

// `metrics` must be an object, or null. The step comes first, which is where a line is cut back by.
Metrics WithStep(int step, const Metrics& metrics);
std::string LineOf(const Metrics& metrics);

class StepLog {
 public:
  // `wandb` has been started.
  StepLog(Job& job, const v1::JobSpec& spec, const RunFolder& folder, std::optional<WandbRun> wandb)
      : job_(job),
        spec_(spec),
        folder_(folder),
        wandb_(std::move(wandb)),
        redactor_(SecretsOfThisProcess(spec)) {}

  // Drops what was recorded after the state's step, and its line of metrics if that is unvalidated.
  // It takes over the lines that the state has and the files lack.
  absl::Status Begin(const stored::Checkpoint& state);
  // Has the state keep the lines that are held, so that they outlast this driver.
  void CopyHeldLinesTo(stored::Checkpoint& state) const;

  void AddSamples(int step, const std::vector<Metrics>& samples);
  absl::Status AddMetrics(const Metrics& given);

  // A checkpoint must not get ahead of the lines, which could never be made again.
  bool is_behind() const { return !samples_.empty() || !metrics_.empty(); }
  absl::Status CatchUp();

  void Close();

 private:
  absl::Status WriteHeldLines();
  absl::Status Flush();
  template <class Tracker>
  void GiveUpOnFailure(std::optional<Tracker>& tracker, const absl::Status& outcome);

  Job& job_;
  const v1::JobSpec& spec_;
  const RunFolder& folder_;
  std::optional<WandbRun> wandb_;
  const Redactor redactor_;
  std::optional<EventFile> events_;
  int step_ = 0;
  std::string samples_;
  std::string metrics_;
  // In a row.
  int failures_ = 0;
};

}  // namespace rankherd
