// StepLog writes the record of each step to metrics.jsonl, samples.jsonl, validation.jsonl,
// TensorBoard and Weights & Biases.
//
// Lines that cannot be written are buffered and retried, up to checkpoint.max_retries times in a
// row. If TensorBoard or Weights & Biases fails, it is dropped with a warning, because
// metrics.jsonl holds the same data.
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

// Returns `metrics`, which must be a JSON object or null, with "step" as its first field. That
// field must come first because StepOf() reads the first "step" in a line.
Metrics WithStep(int step, const Metrics& metrics);
std::string LineOf(const Metrics& metrics);

class StepLog {
 public:
  // If `wandb` is given, it must already have been started.
  StepLog(Job& job, const v1::JobSpec& spec, const RunFolder& folder, std::optional<WandbRun> wandb)
      : job_(job),
        spec_(spec),
        folder_(folder),
        wandb_(std::move(wandb)),
        redactor_(SecretsOfThisProcess(spec)) {}

  // Rewinds the log files to `state`. This drops the lines of later steps, and also the metrics
  // line of the state's own step if its validation is unfinished. Lines that `state` holds because
  // they could not be written are buffered again.
  absl::Status Begin(const stored::Checkpoint& state);
  // Copies the buffered, unwritten lines into `state`, so that they survive a restart of the
  // driver.
  void CopyUnwrittenLinesTo(stored::Checkpoint& state) const;

  // The arguments are those of a StepResult.
  void AddSamples(int step, const std::vector<Metrics>& samples, const std::vector<Metrics>& few);
  // This returns only once the lines are written, because no checkpoint holds them.
  absl::Status AddValidation(int step, const std::vector<Metrics>& responses);
  absl::Status AddMetrics(const Metrics& given);

  // Returns whether any lines are still unwritten. A checkpoint must not get ahead of the log
  // files, because the missing lines could never be produced again.
  bool is_behind() const { return !samples_.empty() || !metrics_.empty() || !validation_.empty(); }
  absl::Status CatchUp();

  void Close();

 private:
  absl::Status WriteBufferedLines();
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
  std::string validation_;
  // The last step of which Weights & Biases has got validation responses.
  int shown_validation_ = -1;
  // The number of consecutive writes that have failed.
  int failures_ = 0;
};

}  // namespace rankherd
