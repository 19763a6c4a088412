// PinnedModel keeps one of a job's models as it was when the job started. It uses these subfolders
// of the folder that it is given, and only the policy has the last two:
//
//   model/         Copies of a local model's files. Weights of over 1 GiB are hard-linked instead,
//                  or symlinked if they are on another file system. A model from the Hugging Face
//                  hub is not copied, because recording its revision is enough.
//   adapter/       A copy of the weights of any adapter that the job starts from.
//   descriptions/  The config, tokenizer and chat template files, which a checkpoint or an export
//                  needs beside the weights.

#pragma once

#include <map>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "training/data/inputs.h"
#include "training/recovery/identity.h"

namespace rankherd {

// A map from the name of each file in the job's descriptions/ folder (the model's config, tokenizer
// and chat template) to its contents.
using Descriptions = std::shared_ptr<const std::map<std::string, std::string>>;

absl::StatusOr<Descriptions> ReadJobsDescriptions(const fs::path& job_folder);
// Writes each of `descriptions` that is missing from the job's descriptions/ folder.
absl::Status WriteJobsDescriptions(const fs::path& job_folder, const Descriptions& descriptions);

class PinnedModel {
 public:
  // `key` is the job key that names the model, and `node` is the node of this process.
  PinnedModel(fs::path job_folder, std::string key, std::string node);

  static fs::path DescriptionsIn(const fs::path& job_folder) { return job_folder / "descriptions"; }

  // Returns the model that a driver should load in place of the job's `model`: the pinned folder,
  // the hub name with its pinned revision, or `model` itself if nothing is pinned yet. Returns
  // INVALID_ARGUMENT if a pinned weight file is gone.
  absl::StatusOr<std::string> Source(const std::string& model) const;
  // Returns the folder into which an earlier driver on this node downloaded the model, or "".
  std::string Downloaded() const {
    return record_ && record_->downloaded_on() == node_ ? record_->downloaded_to() : "";
  }
  // Returns the pinned copy of `adapter`, or `adapter` itself if nothing is pinned yet.
  std::string AdapterSource(const std::string& adapter) const {
    return record_ ? (job_folder_ / "adapter").string() : adapter;
  }
  // Pins the model that `inputs` has loaded, unless an earlier driver of the job has done so.
  // Returns the identity of the job's inputs, which is computed on the first call and then stored.
  // Returns INVALID_ARGUMENT if the weights have been overwritten since then.
  absl::StatusOr<Identity> Pin(const v1::JobSpec& spec, const JobInputs& inputs);
  // Works like Pin(), for a role that has a model of its own. Returns that model's identity.
  absl::StatusOr<Identity> PinRole(const std::string& role, const JobInputs& inputs);
  // Returns `loaded` with a local model's folder replaced by the pinned folder.
  wire::ModelSource ForWorkers(wire::ModelSource loaded) const;

 private:
  fs::path folder() const { return job_folder_ / "model"; }
  absl::Status LinkWeights(const fs::path& model, stored::PinnedModel& record) const;
  // `also` is called with the identity, only when the model is first pinned.
  absl::StatusOr<Identity> PinFiles(const wire::ModelSource& loaded,
                                    absl::FunctionRef<absl::StatusOr<Identity>()> identify,
                                    absl::FunctionRef<absl::Status(const Identity&)> also);

  const fs::path job_folder_;
  const std::string key_;
  const std::string node_;
  std::optional<stored::PinnedModel> record_;
};

}  // namespace rankherd
