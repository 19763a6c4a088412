// PinnedModels pins every model that a job names: its `model` in the job's own folder, and a
// critic's or a reward's model in a subfolder that has the role's name.
#pragma once

#include <map>
#include <string>

#include "training/data/pinned_model.h"
#include "training/roles/model_actors.h"

namespace rankherd {

class PinnedModels {
 public:
  PinnedModels(const fs::path& job_folder, const v1::JobSpec& spec, const std::string& node);

  // Returns PinnedModel::Downloaded() of each role that names a model.
  std::map<std::string, std::string> Downloaded() const;
  // Replaces each model in `spec` with what PinnedModel::Source() gives for it.
  absl::Status UseSources(v1::JobSpec& spec) const;
  // Replaces the adapter that `spec` starts from, if there is one, with its pinned copy.
  void UseAdapter(v1::JobSpec& spec) const;

  // Returns the job's identity. It covers a critic's own model, but no reward model, because a
  // resumed run may change its rewards.
  absl::StatusOr<Identity> Pin(const v1::JobSpec& spec, const JobInputs& inputs);
  RoleSources ForWorkers(const v1::JobSpec& spec, const JobInputs& inputs) const;

 private:
  PinnedModel policy_;
  std::map<std::string, PinnedModel> others_;
};

}  // namespace rankherd
