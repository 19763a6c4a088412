// FrozenActor is one rank of the reference or of a reward model. actors/frozen_model.h has its
// contract.
#pragma once

#include <memory>
#include <utility>

#include "common/status.h"
#include "rankherd/actor.h"
#include "runtime/trace.h"
#include "worker/checkpoint/load.h"
#include "worker/executor/executor.h"
#include "worker/memory/device.h"
#include "worker/memory/memory_meter.h"
#include "worker/memory/offloaded_weights.h"

namespace rankherd {

class FrozenActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<FrozenActor>> Create(ActorContext& context,
                                                             const wire::FrozenConfig& config) {
    const at::Device device = UseDevice(context.device());
    RH_ASSIGN(const auto folder, LocalModelFolder(config.model()));
    DeviceMesh mesh = DeviceMesh::Connect(context, config.mesh(), Use::kForward, device);
    const std::any inherited = context.inheritance();
    if (const auto* kept = std::any_cast<std::shared_ptr<OffloadedWeights>>(&inherited)) {
      RH_TRY((*kept)->Verify());
      return std::make_unique<FrozenActor>(std::move(mesh), *kept);
    }
    RH_ASSIGN(Weights weights,
              LoadWeights(folder, at::TensorOptions(device).dtype(ComputeType(config.model())),
                          Partition::OfWeights(mesh.shape), mesh.rank, config.model()));
    HostMemory host(PagePinner::For(device), config.host());
    const auto loaded = std::make_shared<OffloadedWeights>(std::move(weights), host.ForOffload());
    loaded->Seal();
    return std::make_unique<FrozenActor>(std::move(mesh), loaded);
  }

  FrozenActor(DeviceMesh mesh, std::shared_ptr<OffloadedWeights> weights)
      : mesh_(std::move(mesh)), weights_(std::move(weights)) {}

  std::any Bequeath() override { return weights_; }

  absl::StatusOr<wire::LogProbs> LogProbs(const wire::LogProbsRequest& request) {
    const MemoryMeter memory(mesh_.device);
    mesh_.RunDrills(request.drills());
    if (BeginDrill(request.drills(), mesh_.rank, wire::Drill::CORRUPT))
      CorruptOneWeight(weights_->at_rest());
    wire::LogProbs logprobs = ComputeLogProbs(*weights_->Fetch(), mesh_, request);
    *logprobs.mutable_memory() = memory.Read();
    return logprobs;
  }

  absl::StatusOr<wire::Nothing> Check(const wire::Nothing& nothing) {
    RH_TRY(weights_->Verify());
    return nothing;
  }

  absl::StatusOr<wire::Trace> Trace(const wire::TraceRequest& request) {
    return SwitchTrace(request.record());
  }

 private:
  const DeviceMesh mesh_;
  const std::shared_ptr<OffloadedWeights> weights_;
};

}  // namespace rankherd
