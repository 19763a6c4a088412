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

// The methods that take a mesh, except Load(), are collective: all of its ranks must call them.
class TrainedState {
 public:
  // Creates the state from the model folder `model`, and reads only the weights that this rank
  // updates, and the frozen ones that it computes with. Call Publish() afterwards, unless the
  // config says that the state will be restored.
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

  // Copies master() into compute(), and all-gathers the shards if only master() is sharded. It then
  // takes the checksums of both.
  void Publish(const DeviceMesh& mesh);
  // Returns SILENT_CORRUPTION if a weight has changed since Publish(). The state is then unusable.
  absl::Status Verify();
  std::optional<wire::UpdateReply::Disagreement> CompareWithReplicas(const DeviceMesh& mesh) const;

  // Takes an optimizer step, and increments the version. If `norm` is not finite, the step is
  // skipped and only the version changes.
  void Update(Weights& gradient, double norm, double lr);

  // Records that the state is the result of a finished step, and takes any snapshot that the
  // request asks for. `label` needs only the rank's mesh and model.
  void Commit(const wire::CommitRequest& request, wire::ShardLabel label,
              const Responder<wire::CommitReply>& responder);
  Snapshotter& snapshotter() { return snapshotter_; }
  // Returns whether an optimizer step has begun since the last Commit(). Skipped ones do not count.
  bool changed() const { return changed_; }
  wire::HeldState Describe() const;

  // These three replace the state: from the original model, from a checkpoint, or from a snapshot.
  // Call Publish() afterwards, unless they fail or the reply names damage on some rank.
  absl::Status Reload(const std::filesystem::path& model);
  absl::Status Restore(const wire::RestoreRequest& request);
  absl::StatusOr<wire::RestoreReply> RestoreSnapshot(const DeviceMesh& mesh,
                                                     const wire::RestoreRequest& request);

  // Starts to write the checkpoint file of `rank` in the background, after waiting for any earlier
  // save. `rank` is this rank, or a replica that holds the same state.
  wire::SaveStarted Save(const std::filesystem::path& folder, const std::string& prefix, int rank);
  wire::SaveProgress SaveProgress() const { return saver_.Progress(); }

 private:
  TrainedState(const ModelConfig& model, const wire::TrainedConfig& config, const DeviceMesh& mesh,
               std::shared_ptr<PagePinner> pinner);

  // Returns the master weights and AdamW's two moments, in the order of kSavedStates.
  std::vector<Weights> States() const;
  // Returns the part of the states that `rank`, which is this rank or a replica, puts in a
  // snapshot.
  Snapshotter::Shard ShardOf(int rank) const;
  // Marks the state as unusable until it has a version and has been published again.
  void BeginChange();
  // Works like BeginChange(), for a change that does not follow from the committed step.
  void Invalidate();

  const wire::AdapterStart adapter_start_;
  const bool will_save_;
  HostMemory host_;
  std::shared_ptr<OffloadedWeights> compute_;
  Weights master_;
  AdamW optimizer_;
  // This is unset if the master weights are a view of compute(), whose checksums then cover them.
  std::optional<WeightChecksums> master_checksums_;
  bool is_corrupt_ = false;
  std::optional<wire::FinishedStep> committed_;
  bool changed_ = false;
  const std::shared_ptr<const ShardLayout> shard_layout_;
  Snapshotter snapshotter_;
  Saver saver_;
};

}  // namespace rankherd
