#include "worker/policy/policy_actor.h"

#include <ranges>
#include <utility>

#include "common/status.h"
#include "worker/checkpoint/export.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"
#include "worker/model/drill.h"
#include "worker/model/executor.h"
#include "worker/policy/loss.h"

namespace rankherd {
namespace {

// Leaves `reply` as it is if an earlier block has had one.
void FindNonFinite(const Weights& gradients, size_t block, wire::BackwardReply& reply) {
  if (!reply.non_finite_parameter().empty() ||
      gradients.blocks[block].isfinite().all().item<bool>())
    return;
  for (const auto& [name, extent] : std::views::reverse(gradients.layout[block].stored)) {
    if (ViewOf(gradients.blocks[block], extent).isfinite().all().item<bool>()) continue;
    reply.set_non_finite_parameter(name);
    reply.set_non_finite_block(static_cast<int>(block));
    return;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<PolicyActor>> PolicyActor::Create(ActorContext& context,
                                                                 const wire::PolicyConfig& config) {
  const at::Device device = UseDevice(context.device());
  RH_ASSIGN(const auto folder, LocalModelFolder(config.model()));
  RH_ASSIGN(Weights master, LoadWeights(folder, at::TensorOptions(device).dtype(at::kFloat)));
  std::unique_ptr<PolicyActor> policy(new PolicyActor(config, folder, std::move(master)));

  RH_ASSIGN(const auto peers, context.JoinGroup(config.data_parallel_group()));
  policy->data_parallel_ = Communicator::Connect(*peers, device);
  if (!config.sync_group().empty() && context.rank() == 0) {
    RH_ASSIGN(const auto receivers, context.JoinGroup(config.sync_group()));
    policy->sync_ = Communicator::Connect(*receivers, device);
  }
  return policy;
}

PolicyActor::PolicyActor(const wire::PolicyConfig& config, std::filesystem::path folder,
                         Weights master)
    : recompute_(config.activation_checkpointing()),
      folder_(std::move(folder)),
      master_(std::move(master)),
      compute_(std::make_shared<Weights>(master_)),
      gradients_(Weights::Zeros(master_.config, master_.options())),
      optimizer_(master_, config.optimizer()) {
  for (at::Tensor& block : compute_->blocks) block = block.to(ComputeType(config.model()));
}

absl::StatusOr<wire::LogProbs> PolicyActor::LogProbs(const wire::LogProbsRequest& request) {
  return ComputeLogProbs(*compute_, request);
}

absl::StatusOr<wire::BackwardReply> PolicyActor::Backward(const wire::BackwardRequest& request) {
  if (request.micro_batches().empty()) {
    return absl::FailedPreconditionError("every rank needs a micro-batch, if only a filler");
  }
  const int rank = data_parallel_->rank();
  RunDrillsOn(master_.options().device(), request.drills(), rank);
  has_gradient_ = false;
  at::_foreach_zero_(gradients_.blocks);
  if (BeginDrill(request.drills(), rank, wire::Drill::NON_FINITE))
    gradients_.Layer(0)[Param::kDown].fill_(NAN);
  wire::BackwardReply reply;
  at::Tensor figures = at::zeros({4}, master_.options().dtype(at::kDouble));
  std::vector<at::Tensor> logprobs;
  std::vector<Work> reductions;

  for (const wire::MicroBatch& batch : request.micro_batches()) {
    const auto loss = [&](const at::Tensor& current) {
      const LossTerms terms = GrpoLoss(current, batch, request);
      figures +=
          at::stack({terms.policy_gradient, terms.kl, terms.clip_fraction, terms.ppo_kl}).detach();
      return terms.total;
    };
    // Weights already hold the global denominator, so the ranks' gradients are summed.
    const auto block_done = [&](size_t block) {
      if (std::ssize(logprobs) + 1 < request.micro_batches_size()) return;
      if (request.find_non_finite()) FindNonFinite(gradients_, block, reply);
      const at::Tensor operand =
          block > 0 ? gradients_.blocks[block]
                    : LastOperand(gradients_.blocks[block], request.drills(), rank);
      if (!operand.defined()) return;
      reductions.push_back(data_parallel_->AllReduce(operand, Reduction::kSum,
                                                     master_.layout[block].name + ".grad"));
    };
    logprobs.push_back(ForwardAndBackward(
        *compute_, batch, {request.temperature(), recompute_, loss, block_done}, gradients_));
  }
  for (Work& reduction : reductions) reduction.Wait();
  data_parallel_->Settle();
  has_gradient_ = true;

  figures = figures.cpu();
  reply.set_pg_loss(figures[0].item<double>());
  reply.set_kl_loss(figures[1].item<double>());
  reply.set_clip_fraction(figures[2].item<double>());
  reply.set_ppo_kl(figures[3].item<double>());
  AppendLogProbs(*reply.mutable_logprobs(), at::cat(logprobs));
  return reply;
}

absl::StatusOr<wire::UpdateReply> PolicyActor::Update(const wire::WeightVersion& target) {
  if (target.version() == master_.version) return last_update_;
  if (target.version() != master_.version + 1 || !has_gradient_) {
    return absl::FailedPreconditionError(absl::StrCat("version ", target.version(),
                                                      " cannot follow version ", master_.version,
                                                      has_gradient_ ? "" : " without a gradient"));
  }
  has_gradient_ = false;
  // Every rank holds the same sum, so all of them skip a non-finite update together.
  last_update_ = optimizer_.Step(master_, gradients_);
  for (size_t block = 0; block < master_.blocks.size(); ++block) {
    if (!compute_->blocks[block].is_same(master_.blocks[block]))
      compute_->blocks[block].copy_(master_.blocks[block]);
  }
  master_.version = compute_->version = target.version();
  return last_update_;
}

absl::StatusOr<wire::Nothing> PolicyActor::SendWeights(const wire::WeightVersion& wanted) {
  if (wanted.version() != compute_->version) {
    return absl::FailedPreconditionError(absl::StrCat(
        "version ", wanted.version(), " is wanted, and the weights are at ", compute_->version));
  }
  if (sync_ == nullptr) return wire::Nothing();
  for (size_t block = 0; block < compute_->blocks.size(); ++block) {
    sync_->Broadcast(compute_->blocks[block], 0, compute_->layout[block].name).Wait();
  }
  sync_->Settle();
  return wire::Nothing();
}

absl::StatusOr<wire::Nothing> PolicyActor::Export(const wire::ExportRequest& request) {
  const absl::Status status = ExportModel(master_, folder_, request.folder());
  if (status.ok()) return wire::Nothing();
  return ToStatus(
      MakeError(v1::Error::STORAGE_FAILED, status.message(),
                "Check that this node can write to the run folder, and that it has room."));
}

}  // namespace rankherd
