// What the driver of a job file is given, and the run folder in which it records its steps. A
// driver that trains the job's model uses training.h instead.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"
#include "rankherd/driver.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Figures by name, as a JSON object. One that is not finite is written as null.
using Metrics = nlohmann::ordered_json;

// For a driver's main thread. Not meant to be derived from: it will gain methods.
class RunInfo {
 public:
  virtual ~RunInfo() = default;

  // The job file, with every default filled in.
  virtual const v1::JobSpec& spec() const = 0;
  // Its `arguments`, as a JSON object.
  virtual const nlohmann::json& arguments() const = 0;
  // The run folder, which every node sees.
  virtual const std::filesystem::path& folder() const = 0;
  // Whether the job was started with --resume.
  virtual bool resumes() const = 0;

  // Where the driver finds one of the job's `files`, or a file in one that is a folder, given as in
  // the job file. That may be a copy, which only the driver's node has.
  virtual std::filesystem::path Locate(std::string_view path) const = 0;
};

class JobRun : public RunInfo {
 public:
  // Claims the run folder, or says why that is not possible. Once for each driver.
  static absl::StatusOr<std::unique_ptr<JobRun>> Open(Job& job);

  // Ends a step, counted from 1, with a line of metrics.jsonl, which also goes to the job's
  // trackers. The terminal shows the first 3 figures, and the dashboard draws 12. A driver's first
  // call drops the lines from its step on, so a step that is done again has one.
  virtual absl::Status FinishStep(int step, int total_steps, const Metrics& metrics) = 0;

  // After the last step. Waits for the lines and the trackers.
  virtual absl::Status Close() = 0;
};

}  // namespace rankherd
