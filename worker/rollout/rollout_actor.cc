#include "worker/rollout/rollout_actor.h"

#include "common/status.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"
#include "worker/model/drill.h"
#include "worker/rollout/generator.h"

namespace rankherd {
namespace {

// A GPU belongs to one worker, while a node's memory is shared by all of them.
double DefaultMemoryFraction(at::Device device) { return device.is_cuda() ? 0.25 : 0.1; }

}  // namespace

absl::StatusOr<std::unique_ptr<RolloutActor>> RolloutActor::Create(
    ActorContext& context, const wire::RolloutConfig& config) {
  const at::Device device = UseDevice(context.device());
  auto rollout = std::make_unique<RolloutActor>();
  rollout->rank_ = context.rank();
  const double fraction =
      config.has_memory_fraction() ? config.memory_fraction() : DefaultMemoryFraction(device);
  rollout->cache_bytes_ = static_cast<int64_t>(fraction * static_cast<double>(TotalMemory(device)));

  if (config.sync_group().empty()) {
    const auto* source =
        dynamic_cast<WeightSource*>(context.FindColocated(config.colocated_role()));
    if (source == nullptr) {
      return absl::FailedPreconditionError(
          absl::StrCat("this worker has no policy '", config.colocated_role(), "'"));
    }
    rollout->weights_ = source->SharedWeights();
    return rollout;
  }
  RH_ASSIGN(const auto folder, LocalModelFolder(config.model()));
  RH_ASSIGN(const ModelConfig model, ReadModelConfig(folder));
  rollout->weights_ = rollout->received_ = std::make_shared<Weights>(
      Weights::Zeros(model, at::TensorOptions(device).dtype(ComputeType(config.model()))));
  RH_ASSIGN(const auto group, context.JoinGroup(config.sync_group()));
  rollout->sync_ = Communicator::Connect(*group, device);
  return rollout;
}

absl::Status RolloutActor::RequireVersion(int64_t version) const {
  if (weights_->version == version) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "weight version ", version, " is needed, and this rank holds ", weights_->version));
}

absl::StatusOr<wire::Nothing> RolloutActor::LoadWeights(const wire::WeightVersion& wanted) {
  if (sync_ != nullptr) {
    received_->version = -1;
    for (size_t block = 0; block < received_->blocks.size(); ++block) {
      const at::Tensor& buffer = received_->blocks[block];
      const at::Tensor operand = block + 1 < received_->blocks.size()
                                     ? buffer
                                     : LastOperand(buffer, wanted.drills(), rank_);
      if (operand.defined()) sync_->Broadcast(operand, 0, received_->layout[block].name).Wait();
    }
    sync_->Settle();
    received_->version = wanted.version();
  }
  RH_TRY(RequireVersion(wanted.version()));
  return wire::Nothing();
}

absl::StatusOr<wire::GenerateReply> RolloutActor::Generate(const wire::GenerateRequest& request) {
  RH_TRY(RequireVersion(request.weight_version()));
  RunDrillsOn(weights_->options().device(), request.drills(), rank_);
  return GenerateCompletions(*weights_, request, cache_bytes_);
}

}  // namespace rankherd
