// Keeps a job's model as it was when the job started, in the job's own folder.
//
//   model/         Copies of a local model's files. Weights of over 1 GiB get hard links instead,
//                  or on another file system symbolic ones. A model from the hub needs none of
//                  this, since its revision is kept.
//   descriptions/  What a checkpoint or an export needs beside the weights.

#pragma once

#include <map>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "training/data/inputs.h"
#include "training/recovery/identity.h"

namespace rankherd {

// The contents of each file of descriptions/, by its name.
using Descriptions = std::shared_ptr<const std::map<std::string, std::string>>;

absl::StatusOr<Descriptions> ReadJobsDescriptions(const fs::path& job_folder);
// Writes those that are not there.
absl::Status WriteJobsDescriptions(const fs::path& job_folder, const Descriptions& descriptions);

class PinnedModel {
 public:
  explicit PinnedModel(fs::path job_folder);

  static fs::path DescriptionsIn(const fs::path& job_folder) { return job_folder / "descriptions"; }

  // Returns what a driver is to load in place of the job's `model`.
  absl::StatusOr<std::string> Source(const std::string& model) const;
  // Pins the model that has been loaded, unless an earlier driver has. Returns the identity of the
  // job's inputs, which it computes only once. It is an error if the weights have been overwritten.
  absl::StatusOr<Identity> Pin(const v1::JobSpec& spec, const JobInputs& inputs);
  // Returns where the workers find it.
  wire::ModelSource ForWorkers(wire::ModelSource loaded) const;

 private:
  fs::path folder() const { return job_folder_ / "model"; }
  absl::Status LinkWeights(const JobInputs& inputs, stored::PinnedModel& record) const;

  const fs::path job_folder_;
  std::optional<stored::PinnedModel> record_;
};

}  // namespace rankherd
