// This file gives a driver its job file's settings, and the run folder in which it records its
// steps. A driver that trains the job's model should use training.h instead.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"
#include "rankherd/driver.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Metrics is a JSON object that maps names to numbers. A number that is not finite is written as
// null.
using Metrics = nlohmann::ordered_json;

// RunInfo gives read access to a run's settings and files. Use it only on the driver's main thread.
// Do not derive from this class, because it will gain methods.
class RunInfo {
 public:
  virtual ~RunInfo() = default;

  // Returns the job file's settings, with every default filled in.
  virtual const v1::JobSpec& spec() const = 0;
  // Returns the job file's `arguments`, as a JSON object.
  virtual const nlohmann::json& arguments() const = 0;
  // Returns the run folder, which is visible from every node.
  virtual const std::filesystem::path& folder() const = 0;
  // Returns whether the job was started with --resume.
  virtual bool resumes() const = 0;

  // Returns the path at which the driver can read one of the job's `files`, or a file inside one
  // that is a folder. `path` is spelled as in the job file. The result may be a copy that exists
  // only on the driver's node.
  virtual std::filesystem::path Locate(std::string_view path) const = 0;
};

class JobRun : public RunInfo {
 public:
  // Takes ownership of the run folder, or returns an error that says why it cannot. A driver may
  // call it only once.
  static absl::StatusOr<std::unique_ptr<JobRun>> Open(Job& job);

  // Records a finished step as a line of metrics.jsonl, and sends the line to the job's experiment
  // trackers. Steps count from 1. The terminal shows the first 3 metrics, and the dashboard plots
  // the first 12. A driver's first call deletes any existing lines from `step` on, so that a step
  // that is repeated after a restart has only one line.
  virtual absl::Status FinishStep(int step, int total_steps, const Metrics& metrics) = 0;

  // Waits until all metrics have been written and the trackers have finished. Call it after the
  // last step.
  virtual absl::Status Close() = 0;
};

}  // namespace rankherd
