// WandbRun logs a job's metrics to Weights & Biases through a child process, python/wandb_host.py.
#pragma once

#include <span>

#include "rankherd/run.h"
#include "runtime/python_process.h"
#include "training/run/run_folder.h"

namespace rankherd {

class WandbRun {
 public:
  // Starts the child process and checks the settings, without sending or writing anything. Returns
  // INVALID_ARGUMENT if the wandb package is missing or wandb.init does not accept log.wandb.
  static absl::StatusOr<WandbRun> Prepare(const v1::JobSpec& spec);

  // Starts a Weights & Biases run, or resumes the one whose id is stored in `folder`.
  absl::Status Start(const v1::JobSpec& spec, const RunFolder& folder);
  absl::Status Log(const Metrics& metrics);
  // Logs the readable fields of some samples as the table `name`.
  absl::Status LogTable(std::string_view name, int step, std::span<const Metrics> samples);
  // Ends the run, and blocks until all metrics have been sent.
  absl::Status Finish();

 private:
  explicit WandbRun(PythonProcess host) : host_(std::move(host)) {}

  absl::StatusOr<nlohmann::json> Ask(std::string_view operation, nlohmann::json arguments,
                                     absl::Duration timeout);

  PythonProcess host_;
};

}  // namespace rankherd
