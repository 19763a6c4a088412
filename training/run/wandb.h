// A job's run at Weights & Biases; python/wandb_host.py is the other end.
#pragma once

#include "rankherd/run.h"
#include "runtime/python_process.h"
#include "training/run/run_folder.h"

namespace rankherd {

class WandbRun {
 public:
  // INVALID_ARGUMENT if the package is missing or refuses log.wandb. Sends and writes nothing.
  static absl::StatusOr<WandbRun> Prepare(const v1::JobSpec& spec);

  // Goes on with the folder's run, if it has one.
  absl::Status Start(const v1::JobSpec& spec, const RunFolder& folder);
  absl::Status Log(const Metrics& metrics);
  // Returns once all has been sent.
  absl::Status Finish();

 private:
  explicit WandbRun(PythonProcess host) : host_(std::move(host)) {}

  absl::StatusOr<nlohmann::json> Ask(std::string_view operation, nlohmann::json arguments,
                                     absl::Duration timeout);

  PythonProcess host_;
};

}  // namespace rankherd
