#include "worker/rollout/rollout_actor.h"

#include "batch/work_sizes.h"
#include "common/status.h"
#include "worker/checkpoint/adapters.h"
#include "worker/checkpoint/load.h"
#include "worker/memory/device.h"
#include "worker/memory/memory_meter.h"

namespace rankherd {
namespace {

absl::Status RequireVersion(const Weights& weights, int64_t version) {
  if (weights.version == version) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "weight version ", version, " is needed, and this rank holds ", weights.version));
}

absl::Status LoadOwnWeights(OffloadedWeights& own, const std::filesystem::path& folder,
                            const wire::RolloutConfig& config) {
  const OffloadedWeights::Lease weights = own.Fetch();
  RH_TRY(LoadInto(*weights, folder));
  wire::AdapterStart adapters;
  adapters.set_folder(config.adapter_folder());
  RH_TRY(InitializeAdapters(*weights, adapters));
  weights->version = 0;
  own.Seal();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<RolloutActor>> RolloutActor::Create(
    ActorContext& context, const wire::RolloutConfig& config) {
  const at::Device device = UseDevice(context.device());
  auto rollout = std::make_unique<RolloutActor>();
  rollout->mesh_ =
      DeviceMesh::Connect(context, config.mesh(), Use::kForward, device, config.cuda_graphs());
  const DeviceMesh& mesh = rollout->mesh_;
  const double fraction = config.has_memory_fraction() ? config.memory_fraction()
                                                       : DefaultCacheFraction(device.is_cuda());
  // Tensor-parallel ranks must form the same batches, even on devices of different sizes, so all of
  // them use the smallest cache size.
  const int64_t cache_bytes =
      mesh.tensor.Agree(static_cast<int64_t>(fraction * static_cast<double>(TotalMemory(device))),
                        Reduction::kMin, "cache_bytes");

  if (!config.colocated_role().empty()) {
    const auto* source =
        dynamic_cast<WeightSource*>(context.FindColocated(config.colocated_role()));
    if (source == nullptr) {
      return absl::FailedPreconditionError(
          absl::StrCat("this worker has no policy '", config.colocated_role(), "'"));
    }
    rollout->weights_ = rollout->policy_weights_ = source->SharedWeights();
  }
  if (config.has_sync() || config.loads_weights()) {
    RH_ASSIGN(const auto folder, LocalModelFolder(config.model()));
    RH_ASSIGN(const ModelConfig model, ReadTrainedConfig(folder, config.model()));
    const auto options = at::TensorOptions(device).dtype(ComputeType(config.model()));
    if (const std::any inherited = context.inheritance(); inherited.has_value()) {
      // The job may use the samples that these weights gave before it was restarted.
      rollout->received_ = std::any_cast<std::shared_ptr<OffloadedWeights>>(inherited);
      RH_TRY(rollout->received_->Verify());
    } else {
      rollout->received_ = std::make_shared<OffloadedWeights>(Weights::Zeros(
          WeightLayout(model, Partition::OfWeights(mesh.shape), mesh.rank), options));
      // A weight sync carries only the weights that are trained.
      RH_TRY(config.has_sync() ? LoadFrozen(rollout->received_->weights(), folder)
                               : LoadOwnWeights(*rollout->received_, folder, config));
    }
    rollout->weights_ = rollout->received_;
    if (config.has_sync()) rollout->sync_.emplace(context, config.sync(), model, options);
  }
  if (rollout->weights_ == nullptr)
    return absl::FailedPreconditionError("the rollout's config names no source of weights");
  rollout->engine_ =
      std::make_unique<Engine>(rollout->weights_->weights(), mesh,
                               EngineOptions{.cache_bytes = cache_bytes,
                                             .least_cache_tokens = config.least_cache_tokens(),
                                             .graphs = config.cuda_graphs(),
                                             .records_routing = config.records_routing()});
  return rollout;
}

absl::StatusOr<wire::MemoryUse> RolloutActor::LoadWeights(const wire::WeightVersion& wanted) {
  const MemoryMeter memory(mesh_.device);
  if (policy_weights_ != nullptr)
    RH_TRY(RequireVersion(policy_weights_->weights(), wanted.version()));
  if (sync_) {
    auto& sync = *sync_;
    RH_TRY(Check({}));
    received_->Unseal();
    const OffloadedWeights::Lease received = received_->Fetch();
    received->version = -1;
    sync.group().ArmDrills(wanted.drills(), mesh_.rank);
    RH_TRY(policy_weights_ != nullptr ? sync.Run(&*policy_weights_->Fetch(), &*received)
                                      : sync.Run(nullptr, &*received));
    received->version = wanted.version();
    received_->Seal();
  }
  return memory.Read();
}

absl::StatusOr<wire::StepReply> RolloutActor::Step(const wire::StepRequest& request) {
  if (weights_->weights().version < 0)
    return absl::FailedPreconditionError("this rank holds no complete version of the weights");
  const MemoryMeter memory(mesh_.device);
  mesh_.RunDrills(request.drills());
  if (BeginDrill(request.drills(), mesh_.rank, wire::Drill::CORRUPT))
    CorruptOneWeight(weights_->at_rest());
  is_unchecked_ = received_ != nullptr;
  // NOLINTNEXTLINE(modernize-make-unique): a Lease cannot be moved.
  if (lease_ == nullptr) lease_.reset(new OffloadedWeights::Lease(weights_->Fetch()));
  wire::StepReply reply = engine_->Step(request);
  if (mesh_.tensor.rank() > 0) reply.Clear();
  *reply.mutable_memory() = memory.Read();
  return reply;
}

absl::StatusOr<wire::Nothing> RolloutActor::Check(const wire::Nothing& nothing) {
  if (std::exchange(is_unchecked_, false)) RH_TRY(received_->Verify());
  return nothing;
}

absl::StatusOr<wire::Nothing> RolloutActor::Release(const wire::Nothing& nothing) {
  engine_->Release();
  lease_.reset();
  if (policy_weights_ != nullptr) ReleaseFreedMemory(mesh_.device);
  return nothing;
}

}  // namespace rankherd
