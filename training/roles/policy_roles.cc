#include "training/roles/policy_roles.h"

#include <cmath>
#include <memory>
#include <utility>

#include "job/gangs.h"
#include "job/lr_schedule.h"
#include "training/data/pinned_model.h"
#include "training/roles/call_checks.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {
namespace {

std::shared_ptr<PlannedBatch> PlanFor(std::span<const SampleView> samples, const Mesh& mesh,
                                      int64_t token_budget) {
  return std::make_shared<PlannedBatch>(std::vector(samples.begin(), samples.end()), mesh,
                                        token_budget);
}

// Computes the log-probs of `batch` on `actors`. `memory` is the name under which the call's peak
// memory appears in the step's metrics.
template <class Role>
Future<TokenLogProbs> AskLogProbs(const ActorGroup<Role>& actors,
                                  const std::shared_ptr<PlannedBatch>& batch,
                                  const wire::LogProbsRequest& request, StepState& step,
                                  const char* memory) {
  return actors.ScatterShared(Role::kLogProbs, batch->Requests(request))
      .AndThen([batch, &step, memory,
                counts = step.under_way()](const std::vector<wire::LogProbs>& replies) {
        for (const wire::LogProbs& reply : replies) {
          if (counts) step.RecordPeakMemory(memory, reply.memory().peak_bytes());
        }
        return batch->BySample(replies);
      });
}

wire::BackwardRequest RequestFor(std::span<const SampleView> samples, const Loss& loss) {
  wire::BackwardRequest request;
  request.set_temperature(loss.temperature);
  request.set_objective(loss.objective);
  request.set_clip_low(loss.clip_low);
  request.set_clip_high(loss.clip_high);
  request.set_dual_clip(loss.dual_clip);
  request.set_kl_coef(loss.kl_coef);
  request.set_entropy_coef(loss.entropy_coef);
  request.set_importance_cap(loss.importance_cap);
  for (const SampleView& sample : samples) {
    if (sample.weight > 0)
      request.set_live_targets(request.live_targets() + std::ssize(sample.response));
  }
  return request;
}

absl::StatusOr<BackwardResult> SumOverRanks(const std::vector<wire::BackwardReply>& replies,
                                            const PlannedBatch& batch) {
  BackwardResult sum;
  std::vector<wire::LogProbs> logprobs;
  logprobs.reserve(replies.size());
  for (const wire::BackwardReply& reply : replies) {
    sum.pg_loss += reply.pg_loss();
    sum.kl_loss += reply.kl_loss();
    sum.clip_fraction += reply.clip_fraction();
    sum.ppo_kl += reply.ppo_kl();
    sum.entropy += reply.entropy();
    logprobs.push_back(reply.logprobs());
  }
  RH_ASSIGN(sum.logprobs, batch.BySample(logprobs));
  return sum;
}

}  // namespace

Future<TokenLogProbs> ReferenceRole::LogProbs(std::span<const SampleView> samples,
                                              double temperature) {
  if (const absl::Status status = CheckSamples(samples, temperature, models_); !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  *request.mutable_drills() = step_.TakeDrills("reference");
  return AskLogProbs(actors_,
                     PlanFor(samples, ReferenceMesh(spec_), spec_.reference().micro_batch_tokens()),
                     request, step_, "reference");
}

PolicyRole::PolicyRole(const ModelActors& models, Job& job, const v1::JobSpec& spec,
                       StepState& step, const RunFolder& folder, int64_t version)
    : models_(models),
      job_(job),
      spec_(spec),
      step_(step),
      folder_(folder),
      non_finite_(spec.optimizer().non_finite_steps()),
      version_(version) {}

double PolicyRole::scheduled_lr() const {
  return LearningRate(spec_.optimizer(), std::max(1, step_.number()), step_.total_steps());
}

Future<TokenLogProbs> PolicyRole::LogProbs(std::span<const SampleView> samples,
                                           double temperature) {
  if (const absl::Status status = CheckSamples(samples, temperature, models_); !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  return AskLogProbs(models_.policy,
                     PlanFor(samples, PolicyMesh(spec_), spec_.policy().micro_batch_tokens()),
                     request, step_, "train");
}

Future<BackwardResult> PolicyRole::Backward(std::span<const SampleView> samples, const Loss& loss) {
  backward_.reset();
  absl::Status status = CheckSamples(samples, loss.temperature, models_);
  status.Update(CheckLoss(loss));
  if (loss.kl_coef != 0 && !samples.empty() && samples.front().ref_logprobs.empty())
    status.Update(absl::OutOfRangeError("a loss with a kl_coef needs ref_logprobs"));
  if (!status.ok()) return Future<BackwardResult>::Failed(status);

  wire::BackwardRequest request = RequestFor(samples, loss);
  request.set_find_non_finite(non_finite_.wants_search());
  *request.mutable_drills() = step_.TakeDrills("policy");
  const auto batch = PlanFor(samples, PolicyMesh(spec_), spec_.policy().micro_batch_tokens());
  return backward_
      .emplace(models_.policy.ScatterShared(builtin::Policy::kBackward, batch->Requests(request)))
      .AndThen([batch](const auto& replies) { return SumOverRanks(replies, *batch); });
}

absl::StatusOr<UpdateResult> PolicyRole::Update(std::optional<double> lr) {
  if (!backward_ || !step_.under_way())
    return absl::FailedPreconditionError(
        "an update belongs in a step, after a Backward() of its own");
  if (lr) RH_TRY(CheckRate(*lr));
  RH_ASSIGN(const std::vector<wire::BackwardReply> backward, backward_->Get());
  backward_.reset();
  if (spec_.log().gradients())
    RH_TRY(Write(folder_.gradients_folder() / absl::StrCat("update-", version_ + 1),
                 /*gradient=*/true));

  wire::UpdateRequest request;
  request.set_version(version_ + 1);
  request.set_lr(lr.value_or(scheduled_lr()));
  RH_ASSIGN(const auto ranks, models_.policy.Broadcast(builtin::Policy::kUpdate, request).Get());
  ++version_;

  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    step_.RecordPeakMemory("train", backward[rank].memory().peak_bytes());
    step_.RecordPeakMemory("train", ranks[rank].memory().peak_bytes());
    step_.RecordPeakMemory("held", ranks[rank].memory().held_bytes());
    if (!ranks[rank].unpinned().empty() && !std::exchange(warned_of_pinning_, true))
      job_.Say("warning: some host buffers are pageable, and so slower: " + ranks[rank].unpinned());
  }
  if (ranks.front().skipped()) {
    job_.Say(
        absl::StrCat("step ", step_.number(), ": skipped an update whose gradient is not finite"));
    non_finite_.AddSkippedUpdate(step_.number(), backward);
  }
  return UpdateResult{request.lr(), ranks.front().grad_norm(), ranks.front().skipped()};
}

absl::Status PolicyRole::Export(const std::filesystem::path& folder) {
  return Write(std::filesystem::absolute(folder), /*gradient=*/false);
}

absl::Status PolicyRole::Write(const std::filesystem::path& folder, bool gradient) {
  RH_TRY(folder_.CheckOwner());
  wire::ExportRequest request;
  request.set_descriptions(
      PinnedModel::DescriptionsIn(JobFolderIn(folder_.path(), job_.id())).string());
  request.set_folder(folder.string());
  request.set_gradient(gradient);
  RH_ASSIGN(const auto ranks, models_.policy.Broadcast(builtin::Policy::kExport, request).Get());
  if (const std::string& aside = ranks.front().set_aside(); !aside.empty())
    job_.Say(absl::StrCat("files of ", folder.string(),
                          " that differed from the new ones are now in ", aside));
  return absl::OkStatus();
}

}  // namespace rankherd
