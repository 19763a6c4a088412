#include "worker/policy/policy_actor.h"

#include <cmath>
#include <ranges>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "storage/checksum.h"
#include "worker/checkpoint/export.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"
#include "worker/model/executor.h"
#include "worker/model/memory_meter.h"
#include "worker/policy/loss.h"

namespace rankherd {
namespace {

// Leaves `reply` as it is if an earlier block has had one.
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

absl::Status RunFolderFailure(const absl::Status& cause) {
  return ToStatus(MakeError(v1::Error::STORAGE_FAILED, cause.message(),
                            "Check that this node can use the run folder, and that it has room."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<PolicyActor>> PolicyActor::Create(ActorContext& context,
                                                                 const wire::PolicyConfig& config) {
  return CreateWith(PagePinner::For(at::Device(context.device())), context, config);
}

absl::StatusOr<std::unique_ptr<PolicyActor>> PolicyActor::CreateWith(
    std::shared_ptr<PagePinner> pinner, ActorContext& context, const wire::PolicyConfig& config) {
  const at::Device device = UseDevice(context.device());
  RH_ASSIGN(const auto folder, LocalModelFolder(config.model()));
  DeviceMesh mesh = DeviceMesh::Connect(context, config.mesh(), Use::kTraining, device);
  HostMemory host(std::move(pinner), config.host());
  RH_ASSIGN(MasterWeights weights, MasterWeights::Load(folder, mesh, ComputeType(config.model()),
                                                       config.host().offload() ? &host : nullptr));
  std::unique_ptr<PolicyActor> policy(
      new PolicyActor(config, folder, std::move(mesh), std::move(host), std::move(weights)));
  if (config.has_sync()) {
    const Weights& sent = policy->weights_.compute()->weights();
    policy->sync_.emplace(context, config.sync(), sent.layout->config, sent.options());
  }
  return policy;
}

PolicyActor::PolicyActor(const wire::PolicyConfig& config, std::filesystem::path folder,
                         DeviceMesh mesh, HostMemory host, MasterWeights weights)
    : recompute_(config.activation_checkpointing()),
      offload_(config.host().offload()),
      folder_(std::move(folder)),
      mesh_(std::move(mesh)),
      host_(std::move(host)),
      weights_(std::move(weights)),
      gradients_(weights_.master().layout->config, mesh_),
      optimizer_(weights_.master(), config.optimizer(), offload_ ? &host_ : nullptr) {
  if (offload_) gradients_.Release();
  if (config.will_save()) saver_.emplace(*weights_.master().layout, host_);
}

absl::StatusOr<wire::LogProbs> PolicyActor::LogProbs(const wire::LogProbsRequest& request) {
  return ComputeLogProbs(*weights_.compute()->Fetch(), mesh_, request);
}

absl::StatusOr<wire::BackwardReply> PolicyActor::Backward(const wire::BackwardRequest& request) {
  if (request.micro_batches().empty()) {
    return absl::FailedPreconditionError("every rank needs a micro-batch, if only a filler");
  }
  const MemoryMeter memory(mesh_.device);
  mesh_.RunDrills(request.drills());
  const bool poisoned = BeginDrill(request.drills(), mesh_.rank, wire::Drill::NON_FINITE);
  const ParkedWeights::Visit visit = weights_.compute()->Fetch();
  const Weights& weights = *visit;
  wire::BackwardReply reply;
  at::Tensor figures = at::zeros({5}, weights.options().dtype(at::kDouble));

  // Targets' weights already hold the global denominator, so gradients are simply summed.
  const auto loss = [&](const wire::MicroBatch& share, const at::Tensor& current,
                        const at::Tensor& entropy) {
    const LossTerms terms = GrpoLoss(current, entropy, share, request);
    figures += at::stack({terms.policy_gradient, terms.kl, terms.clip_fraction, terms.ppo_kl,
                          terms.entropy})
                   .detach();
    return terms.total;
  };
  const auto inspect = [&](size_t block, const at::Tensor& gradient) {
    if (poisoned && block == 1)
      BlockParams(weights.layout->blocks[block], gradient)[Param::kDown].fill_(NAN);
    if (request.find_non_finite()) FindNonFinite(*weights.layout, block, gradient, reply);
  };
  has_gradient_ = false;
  gradients_.Reset(request.micro_batches_size());
  std::vector<at::Tensor> logprobs;
  for (const wire::MicroBatch& batch : request.micro_batches()) {
    logprobs.push_back(ForwardAndBackward(
        weights, mesh_, batch, {request.temperature(), recompute_, loss, inspect}, gradients_));
  }
  gradients_.Finish();
  *reply.mutable_logprobs() = ReportLogProbs(mesh_, logprobs);
  has_gradient_ = true;

  if (mesh_.tensor.rank() == 0) {
    figures = figures.cpu();
    reply.set_pg_loss(figures[0].item<double>());
    reply.set_kl_loss(figures[1].item<double>());
    reply.set_clip_fraction(figures[2].item<double>());
    reply.set_ppo_kl(figures[3].item<double>());
    reply.set_entropy(figures[4].item<double>());
  }
  *reply.mutable_memory() = memory.Read();
  return reply;
}

absl::StatusOr<wire::UpdateReply> PolicyActor::Update(const wire::WeightVersion& target) {
  const int64_t version = weights_.master().version;
  if (target.version() == version) return last_update_;
  if (target.version() != version + 1 || !has_gradient_) {
    return absl::FailedPreconditionError(absl::StrCat("version ", target.version(),
                                                      " cannot follow version ", version,
                                                      has_gradient_ ? "" : " without a gradient"));
  }
  const MemoryMeter memory(mesh_.device);
  has_gradient_ = false;
  // Every rank has the same norm, so all of them skip a non-finite update together.
  last_update_.set_grad_norm(gradients_.Norm());
  last_update_.set_skipped(!std::isfinite(last_update_.grad_norm()));
  if (!last_update_.skipped())
    optimizer_.Step(weights_.master(), gradients_.sum(), last_update_.grad_norm());
  if (offload_) gradients_.Release();
  weights_.Publish(target.version());
  last_update_.set_unpinned(host_.shortfall().message());
  *last_update_.mutable_memory() = memory.Read();
  return last_update_;
}

absl::StatusOr<wire::MemoryUse> PolicyActor::SendWeights(const wire::WeightVersion& wanted) {
  const Weights& weights = weights_.compute()->weights();
  if (wanted.version() != weights.version) {
    return absl::FailedPreconditionError(absl::StrCat(
        "version ", wanted.version(), " is wanted, and the weights are at ", weights.version));
  }
  const MemoryMeter memory(mesh_.device);
  if (sync_) RH_TRY(sync_->Run(&*weights_.compute()->Fetch(), nullptr));
  return memory.Read();
}

absl::StatusOr<wire::Nothing> PolicyActor::Export(const wire::ExportRequest& request) {
  if (request.gradient() && !has_gradient_)
    return absl::FailedPreconditionError("there is no gradient to export");
  const absl::Status status = ExportModel(request.gradient() ? gradients_.sum() : weights_.master(),
                                          mesh_.all, mesh_.device, folder_, request.folder());
  if (!status.ok()) return RunFolderFailure(status);
  return wire::Nothing();
}

std::vector<Weights> PolicyActor::States() {
  return {weights_.master(), optimizer_.first_moments(), optimizer_.second_moments()};
}

absl::StatusOr<wire::SaveStarted> PolicyActor::Save(const wire::SaveRequest& request) {
  if (!saver_) saver_.emplace(*weights_.master().layout, host_);
  if (saver_->busy()) return absl::FailedPreconditionError("the last save is still under way");
  saver_->Start(States(), request.folder());
  wire::SaveStarted started;
  started.set_optimizer_steps(optimizer_.steps());
  return started;
}

absl::StatusOr<wire::SaveProgress> PolicyActor::SaveProgress(const wire::Nothing& /*request*/) {
  if (!saver_) return absl::FailedPreconditionError("no save has been started");
  return saver_->Progress();
}

absl::StatusOr<wire::VerifyReply> PolicyActor::Verify(const wire::VerifyRequest& request) {
  wire::VerifyReply reply;
  for (const stored::CheckpointFile& file : request.files()) {
    const absl::Status status = VerifyFile(request.folder(), file);
    if (absl::IsDataLoss(status)) {
      reply.add_damage(ValidUtf8(status.message()));
    } else if (!status.ok()) {
      return RunFolderFailure(status);
    }
  }
  return reply;
}

absl::StatusOr<wire::Nothing> PolicyActor::Restore(const wire::RestoreRequest& request) {
  has_gradient_ = false;
  const absl::Status status = RestoreStates(request.folder(), request.manifest(), States());
  if (!status.ok()) return RunFolderFailure(status);
  optimizer_.set_steps(request.manifest().optimizer_steps());
  weights_.Publish(request.manifest().weight_version());
  return wire::Nothing();
}

}  // namespace rankherd
