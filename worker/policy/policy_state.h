// All of a policy rank that is worth keeping when its job recovers. It has no connections.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "rankherd/wire/policy.pb.h"
#include "worker/checkpoint/saver.h"
#include "worker/memory/offloaded_weights.h"
#include "worker/parallel/device_mesh.h"
#include "worker/policy/adamw.h"

namespace rankherd {

// Methods that take `mesh` are for all of its ranks together.
class PolicyState {
 public:
  // With the weights of `model`, of which it reads only what this rank updates. Publish() must
  // follow.
  static absl::StatusOr<std::shared_ptr<PolicyState>> Load(const std::filesystem::path& model,
                                                           const wire::PolicyConfig& config,
                                                           const DeviceMesh& mesh,
                                                           std::shared_ptr<PagePinner> pinner);

  // fp32, divided from ZeRO 1 on, and on the host with offload. Its version is that of the whole
  // state.
  const Weights& master() const { return master_; }
  // Divided only under ZeRO 3. In fp32 on one device, the master weights lie within these.
  const std::shared_ptr<OffloadedWeights>& compute() const { return compute_; }
  const HostMemory& host() const { return host_; }

  // Brings compute() up to date with master().
  void Publish(const DeviceMesh& mesh);

  // To the next version. A gradient whose `norm` is not finite changes nothing else.
  void Update(Weights& gradient, double norm, double lr);

  // Says which finished step the state is now that of, with the driver's account of it.
  void Commit(const stored::Checkpoint& step) {
    committed_ = step;
    changed_ = false;
  }
  // Whether an update that was not skipped has begun since then.
  bool changed() const { return changed_; }
  wire::HeldState Describe() const;

  // These three replace it. Publish() must follow.
  absl::Status Reload(const std::filesystem::path& model);
  absl::Status Restore(const wire::RestoreRequest& request);
  absl::Status Refill(const DeviceMesh& mesh, const wire::RefillRequest& request);

  // Starts to write the file of `rank`, which is this one or a replica that holds the same. It
  // waits for any save before it.
  wire::SaveStarted Save(const std::filesystem::path& folder, int rank);
  wire::SaveProgress SaveProgress() const {
    return saver_ ? saver_->Progress() : wire::SaveProgress();
  }

 private:
  PolicyState(const ModelConfig& model, const wire::PolicyConfig& config, const DeviceMesh& mesh,
              std::shared_ptr<PagePinner> pinner);

  // Those of kSavedStates.
  std::vector<Weights> States() const;
  // Until a version is set, the state is not to be used.
  void Invalidate();

  HostMemory host_;
  std::shared_ptr<OffloadedWeights> compute_;
  Weights master_;
  AdamW optimizer_;
  std::optional<stored::Checkpoint> committed_;
  bool changed_ = false;
  std::optional<Saver> saver_;
};

}  // namespace rankherd
