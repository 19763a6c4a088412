// TrainedState holds the weights and optimizer state of one rank. It owns no communicators, so
// it can be kept when the job recovers from a failure.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/checkpoint/saver.h"
#include "worker/memory/offloaded_weights.h"
#include "worker/parallel/device_mesh.h"
#include "worker/trained/adamw.h"

namespace rankherd {

// Publish() and Refill() are collective: all ranks of the mesh must call them together.
class TrainedState {
 public:
  // Creates the state from the model folder `model`, and reads only the weights that this rank
  // updates, and the frozen ones that it computes with. Call Publish() afterwards.
  static absl::StatusOr<std::shared_ptr<TrainedState>> Load(const std::filesystem::path& model,
                                                            const wire::TrainedConfig& config,
                                                            const DeviceMesh& mesh,
                                                            std::shared_ptr<PagePinner> pinner);

  // Returns the fp32 master weights of the trained blocks. They are sharded from ZeRO stage 1 on,
  // and are in host memory with offload. Their version is the version of the whole state.
  const Weights& master() const { return master_; }
  // Returns the weights that forward and backward use, which are sharded only under ZeRO 3. If they
  // are fp32 and are not offloaded, the master weights are a view of them.
  const std::shared_ptr<OffloadedWeights>& compute() const { return compute_; }
  const HostMemory& host() const { return host_; }

  // Copies master() into compute(), and all-gathers the shards if only master() is sharded.
  void Publish(const DeviceMesh& mesh);

  // Takes an optimizer step, and increments the version. If `norm` is not finite, the step is
  // skipped and only the version changes.
  void Update(Weights& gradient, double norm, double lr);

  // Records that the state is the result of a finished step. `step` is the driver's description of
  // that step.
  void Commit(const stored::Checkpoint& step) {
    committed_ = step;
    changed_ = false;
  }
  // Returns whether an optimizer step has begun since the last Commit(). Skipped ones do not count.
  bool changed() const { return changed_; }
  wire::HeldState Describe() const;

  // These three replace the state: from the original model, from a checkpoint, or from a
  // data-parallel replica that still has it. Call Publish() afterwards.
  absl::Status Reload(const std::filesystem::path& model);
  absl::Status Restore(const wire::RestoreRequest& request);
  absl::Status Refill(const DeviceMesh& mesh, const wire::RefillRequest& request);

  // Starts to write the checkpoint file of `rank` in the background, after waiting for any earlier
  // save. `rank` is this rank, or a replica that holds the same state.
  wire::SaveStarted Save(const std::filesystem::path& folder, const std::string& prefix, int rank);
  wire::SaveProgress SaveProgress() const {
    return saver_ ? saver_->Progress() : wire::SaveProgress();
  }

 private:
  TrainedState(const ModelConfig& model, const wire::TrainedConfig& config, const DeviceMesh& mesh,
               std::shared_ptr<PagePinner> pinner);

  // Returns the master weights and AdamW's two moments, in the order of kSavedStates.
  std::vector<Weights> States() const;
  // Marks the state as unusable until a version is set again.
  void Invalidate();

  const wire::AdapterStart adapter_start_;
  HostMemory host_;
  std::shared_ptr<OffloadedWeights> compute_;
  Weights master_;
  AdamW optimizer_;
  std::optional<stored::Checkpoint> committed_;
  bool changed_ = false;
  std::optional<Saver> saver_;
};

}  // namespace rankherd
