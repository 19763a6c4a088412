#include "worker/trained/trained_actor.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "storage/checksum.h"
#include "worker/checkpoint/export.h"
#include "worker/checkpoint/load.h"
#include "worker/executor/executor.h"
#include "worker/memory/device.h"
#include "worker/memory/memory_meter.h"
#include "worker/trained/loss.h"
#include "worker/trained/objectives.h"

namespace rankherd {
namespace {

// Records in `reply` the last parameter of `block` whose gradient is not finite. It does nothing if
// `reply` already names a parameter.
void FindNonFinite(const WeightLayout& layout, size_t block, const at::Tensor& gradient,
                   wire::BackwardReply& reply) {
  if (!reply.non_finite_parameter().empty() || gradient.isfinite().all().item<bool>()) return;
  std::vector<at::Tensor> buffers(block + 1);
  buffers.back() = gradient;
  for (const ShardedTensor& tensor : std::views::reverse(layout.tensors)) {
    if (std::cmp_not_equal(tensor.slice.buffer, block) ||
        ViewOf(buffers, tensor.slice).isfinite().all().item<bool>())
      continue;
    reply.set_non_finite_parameter(tensor.name);
    reply.set_non_finite_block(tensor.slice.buffer);
    return;
  }
}

// Injects NaN for a drill, into the gradient of the stage's first MLP. A stage that has no layer
// gets it in its embedding or head, and a model with adapters in those of its first layer. For any
// other `block`, this does nothing.
void InjectNan(const WeightLayout& layout, size_t block, const at::Tensor& gradient) {
  if (layout.config.lora) {
    const auto first = std::ranges::find_if(
        layout.path, [&](size_t index) { return layout.blocks[index].adapters.has_value(); });
    if (first != layout.path.end() && layout.blocks[*first].adapters == block) gradient.fill_(NAN);
    return;
  }
  const auto mlp = std::ranges::find_if(
      layout.path, [&](size_t index) { return layout.blocks[index].ends_layer; });
  if (mlp == layout.path.end()) {
    if (block == layout.path.back()) gradient.fill_(NAN);
  } else if (block == *mlp) {
    BlockParams(layout.blocks[block], gradient)[Param::kDown].fill_(NAN);
  }
}

absl::Status RunFolderFailure(const absl::Status& cause) {
  return ToStatus(MakeError(v1::Error::STORAGE_FAILED, cause.message(),
                            "Check that this node can use the run folder, and that it has room."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<TrainedActor>> TrainedActor::Create(
    ActorContext& context, const wire::TrainedConfig& config) {
  return CreateWith(PagePinner::For(at::Device(context.device())), context, config);
}

absl::StatusOr<std::unique_ptr<TrainedActor>> TrainedActor::CreateWith(
    std::shared_ptr<PagePinner> pinner, ActorContext& context, const wire::TrainedConfig& config) {
  const at::Device device = UseDevice(context.device());
  RH_ASSIGN(const auto folder, LocalModelFolder(config.model()));
  DeviceMesh mesh = DeviceMesh::Connect(context, config.mesh(), Use::kTraining, device);
  std::shared_ptr<TrainedState> state;
  if (const std::any inherited = context.inheritance(); inherited.has_value()) {
    state = std::any_cast<std::shared_ptr<TrainedState>>(inherited);
    // The driver looks for snapshots next, and should find the one that was being taken.
    state->snapshotter().AwaitCopy();
    RH_TRY(state->Verify());
  } else {
    RH_ASSIGN(state, TrainedState::Load(folder, config, mesh, std::move(pinner)));
    if (!config.will_restore()) state->Publish(mesh);
  }
  std::unique_ptr<TrainedActor> policy(
      new TrainedActor(config, folder, std::move(mesh), std::move(state)));
  if (config.has_sync()) {
    const Weights& sent = policy->state_->compute()->weights();
    policy->sync_.emplace(context, config.sync(), sent.layout->config, sent.options());
  }
  return policy;
}

TrainedActor::TrainedActor(const wire::TrainedConfig& config, std::filesystem::path folder,
                           DeviceMesh mesh, std::shared_ptr<TrainedState> state)
    : recompute_(config.activation_checkpointing()),
      offload_(config.host().offload()),
      lr_(config.optimizer().lr()),
      folder_(std::move(folder)),
      mesh_(std::move(mesh)),
      state_(std::move(state)),
      gradients_(state_->master().layout->config, mesh_) {
  *label_.mutable_mesh() = config.mesh();
  *label_.mutable_model() = config.model();
  if (offload_) gradients_.Release();
}

std::any TrainedActor::Bequeath() {
  state_->snapshotter().Abandon();
  return state_;
}

absl::StatusOr<wire::LogProbs> TrainedActor::LogProbs(const wire::LogProbsRequest& request) {
  const MemoryMeter memory(mesh_.device);
  const OffloadedWeights::Lease lease = state_->compute()->Fetch();
  wire::LogProbs logprobs = ComputeLogProbs(
      request.without_adapters() ? lease->WithoutAdapters() : *lease, mesh_, request);
  *logprobs.mutable_memory() = memory.Read();
  return logprobs;
}

absl::StatusOr<wire::BackwardReply> TrainedActor::Backward(const wire::BackwardRequest& request) {
  if (request.micro_batches().empty()) {
    return absl::FailedPreconditionError("every rank needs a micro-batch, if only a filler");
  }
  if (request.accumulate() && !has_gradient_)
    return absl::FailedPreconditionError("there is no gradient to add to");
  RH_TRY(ObjectiveNamed(request.objective()));
  const MemoryMeter memory(mesh_.device);
  mesh_.RunDrills(request.drills());
  if (BeginDrill(request.drills(), mesh_.rank, wire::Drill::CORRUPT))
    CorruptOneWeight(state_->compute()->at_rest());
  const bool inject_nan = BeginDrill(request.drills(), mesh_.rank, wire::Drill::NON_FINITE);
  const OffloadedWeights::Lease lease = state_->compute()->Fetch();
  const Weights& weights = *lease;
  wire::BackwardReply reply;
  std::vector<std::string> names;
  at::Tensor figures;

  // The targets' weights already include the global denominator, so gradients are summed across
  // micro-batches and ranks, and not averaged.
  const auto loss = [&](const wire::MicroBatch& share, const at::Tensor& current,
                        const at::Tensor& entropy) {
    const LossTerms terms = weights.layout->config.head == Head::kLanguage
                                ? PolicyLoss(current, entropy, share, request, mesh_.context)
                                : ValueLoss(current, share, request);
    names.clear();
    std::vector<at::Tensor> values;
    for (const auto& [name, value] : terms.metrics) {
      names.push_back(name);
      values.push_back(value.detach());
    }
    const at::Tensor more = at::stack(values).to(at::kDouble);
    figures = figures.defined() ? figures + more : more;
    return terms.total;
  };
  const auto inspect = [&](size_t block, const at::Tensor& gradient) {
    if (inject_nan) InjectNan(*weights.layout, block, gradient);
    if (request.find_non_finite()) FindNonFinite(*weights.layout, block, gradient, reply);
  };
  has_gradient_ = false;
  const std::vector<at::Tensor> logprobs = ForwardAndBackward(
      weights, mesh_, request.micro_batches(), request.pixels(),
      {request.temperature(), recompute_, loss, inspect, request.accumulate()}, gradients_);
  *reply.mutable_logprobs() = ReportLogProbs(mesh_, logprobs);
  has_gradient_ = true;

  // Only the last pipeline stage has figures.
  if (mesh_.tensor.rank() == 0 && figures.defined()) {
    figures = figures.cpu();
    for (size_t i = 0; i < names.size(); ++i)
      (*reply.mutable_metrics())[names[i]] = figures.const_data_ptr<double>()[i];
  }
  *reply.mutable_memory() = memory.Read();
  return reply;
}

absl::StatusOr<wire::Nothing> TrainedActor::Scale(const wire::ScaleRequest& request) {
  if (!has_gradient_) return absl::FailedPreconditionError("there is no gradient to scale");
  at::_foreach_mul_(gradients_.sum().blocks, request.factor());
  return wire::Nothing();
}

absl::StatusOr<wire::UpdateReply> TrainedActor::Update(const wire::UpdateRequest& target) {
  const int64_t version = state_->master().version;
  if (target.version() == version) return last_update_;
  if (target.version() != version + 1 || !has_gradient_) {
    return absl::FailedPreconditionError(absl::StrCat("version ", target.version(),
                                                      " cannot follow version ", version,
                                                      has_gradient_ ? "" : " without a gradient"));
  }
  const MemoryMeter memory(mesh_.device);
  has_gradient_ = false;
  const absl::Time before = absl::Now();
  state_->snapshotter().AwaitCopy();
  last_update_.set_snapshot_wait_seconds(absl::ToDoubleSeconds(absl::Now() - before));
  // The other ranks wait for this one in the norm's all-reduce, so none applies a tainted gradient.
  RH_TRY(state_->Verify());
  // Every rank has the same norm, so all of them skip a non-finite update together.
  last_update_.set_grad_norm(gradients_.Norm());
  last_update_.set_skipped(!std::isfinite(last_update_.grad_norm()));
  state_->Update(gradients_.sum(), last_update_.grad_norm(), target.has_lr() ? target.lr() : lr_);
  if (offload_) gradients_.Release();
  state_->Publish(mesh_);
  if (auto disagreement = state_->CompareWithReplicas(mesh_))
    *last_update_.mutable_disagreement() = *std::move(disagreement);
  last_update_.set_unpinned(state_->host().shortfall().message());
  last_update_.set_gpu_warning(GpuWarning());
  *last_update_.mutable_memory() = memory.Read();
  return last_update_;
}

absl::StatusOr<wire::MemoryUse> TrainedActor::SendWeights(const wire::WeightVersion& wanted) {
  const Weights& weights = state_->compute()->weights();
  if (wanted.version() != weights.version) {
    return absl::FailedPreconditionError(absl::StrCat(
        "version ", wanted.version(), " is wanted, and the weights are at ", weights.version));
  }
  const MemoryMeter memory(mesh_.device);
  if (sync_) RH_TRY(sync_->Run(&*state_->compute()->Fetch(), nullptr));
  return memory.Read();
}

absl::StatusOr<wire::ExportReply> TrainedActor::Export(const wire::ExportRequest& request) {
  if (request.gradient() && !has_gradient_)
    return absl::FailedPreconditionError("there is no gradient to export");
  RH_TRY(state_->Verify());
  const absl::StatusOr<std::vector<fs::path>> set_aside = ExportModel(
      request.gradient() ? gradients_.sum() : state_->master(), mesh_.all, mesh_.device,
      {.descriptions = request.descriptions().empty() ? folder_ : fs::path(request.descriptions()),
       .model = request.folder(),
       .adapter = request.adapter_folder(),
       .base = request.gradient() ? fs::path() : folder_,
       .base_name = request.base_name(),
       .base_checksum = request.base_checksum(),
       .options = {.only_finite = !request.gradient()}});
  if (absl::IsOutOfRange(set_aside.status())) {
    return ToStatus(
        MakeError(v1::Error::NON_FINITE,
                  absl::StrCat("the model is not exported, as ", set_aside.status().message()),
                  "Lower the learning rate."));
  }
  if (!set_aside.ok()) return RunFolderFailure(set_aside.status());
  wire::ExportReply reply;
  for (const fs::path& folder : *set_aside) reply.add_set_aside(ValidUtf8(folder.string()));
  return reply;
}

absl::StatusOr<wire::SaveStarted> TrainedActor::Save(const wire::SaveRequest& request) {
  return state_->Save(request.folder(), request.prefix(), mesh_.rank);
}

absl::StatusOr<wire::SaveProgress> TrainedActor::SaveProgress(const wire::Nothing& /*request*/) {
  return state_->SaveProgress();
}

absl::StatusOr<wire::VerifyReply> TrainedActor::Verify(const wire::VerifyRequest& request) {
  wire::VerifyReply reply;
  for (const stored::CheckpointFile& file : request.files()) {
    if (const absl::Status damage = VerifyFile(request.folder(), file); !damage.ok())
      reply.add_damage(ValidUtf8(damage.message()));
  }
  return reply;
}

absl::StatusOr<wire::RestoreReply> TrainedActor::Restore(const wire::RestoreRequest& request) {
  has_gradient_ = false;
  wire::RestoreReply reply;
  if (request.from_snapshot()) {
    RH_ASSIGN(reply, state_->RestoreSnapshot(mesh_, request));
    if (state_->master().version < 0) return reply;
  } else {
    const absl::Status status =
        request.folder().empty() ? state_->Reload(folder_) : state_->Restore(request);
    if (!status.ok()) return RunFolderFailure(status);
  }
  state_->Publish(mesh_);
  return reply;
}

void TrainedActor::Commit(const wire::CommitRequest& request,
                          const Responder<wire::CommitReply>& responder) {
  state_->Commit(request, label_, responder);
}

absl::StatusOr<wire::HeldState> TrainedActor::Held(const wire::Nothing& /*request*/) {
  return state_->Describe();
}

}  // namespace rankherd
