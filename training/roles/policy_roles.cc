#include "training/roles/policy_roles.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "common/actor_names.h"
#include "job/gangs.h"
#include "job/lr_schedule.h"
#include "training/data/pinned_model.h"
#include "training/roles/call_checks.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {
namespace {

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
        return batch->BySequence(replies);
      });
}

wire::BackwardRequest RequestFor(std::span<const Sequence> sequences, const Loss& loss) {
  wire::BackwardRequest request;
  request.set_temperature(loss.temperature);
  request.set_objective(loss.objective);
  *request.mutable_settings() = {loss.settings.begin(), loss.settings.end()};
  request.mutable_settings()->insert(
      {{"clip_low", loss.clip_low}, {"clip_high", loss.clip_high}, {"dual_clip", loss.dual_clip}});
  request.set_kl_coef(loss.kl_coef);
  request.set_entropy_coef(loss.entropy_coef);
  request.set_importance_cap(loss.importance_cap);
  int64_t live = 0;
  for (const Sequence& sequence : sequences) {
    for (size_t i = 0; i < sequence.weights.size(); ++i)
      live += sequence.IsTarget(i) && sequence.weights[i] != 0 ? 1 : 0;
  }
  request.set_live_targets(live);
  return request;
}

absl::StatusOr<BackwardResult> SumOverRanks(const std::vector<wire::BackwardReply>& replies,
                                            const PlannedBatch& batch) {
  BackwardResult sum;
  std::vector<wire::LogProbs> logprobs;
  logprobs.reserve(replies.size());
  for (const wire::BackwardReply& reply : replies) {
    for (const auto& [name, value] : reply.metrics()) sum.metrics[name] += value;
    logprobs.push_back(reply.logprobs());
  }
  for (const auto& [name, field] :
       {std::pair("pg_loss", &sum.pg_loss), std::pair("kl_loss", &sum.kl_loss),
        std::pair("pg_clipfrac", &sum.clip_fraction), std::pair("ppo_kl", &sum.ppo_kl),
        std::pair("entropy", &sum.entropy)}) {
    if (const auto named = sum.metrics.extract(name)) *field = named.mapped();
  }
  RH_ASSIGN(sum.logprobs, batch.BySequence(logprobs));
  return sum;
}

}  // namespace

Future<TokenLogProbs> ReferenceRole::LogProbs(std::span<const Sequence> sequences,
                                              double temperature) {
  if (const absl::Status status = CheckSequences(sequences, temperature, models_); !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  make_room_();
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  if (!models_.reference) {
    request.set_without_adapters(true);
    const auto batch = std::make_shared<PlannedBatch>(sequences, PolicyMesh(spec_),
                                                      spec_.policy().micro_batch_tokens());
    return AskLogProbs(models_.policy, batch, request, step_, "reference");
  }
  *request.mutable_drills() = step_.TakeDrills("reference");
  const auto batch = std::make_shared<PlannedBatch>(sequences, ReferenceMesh(spec_),
                                                    spec_.reference().micro_batch_tokens());
  return AskLogProbs(*models_.reference, batch, request, step_, "reference");
}

PolicyRole::PolicyRole(const ModelActors& models, MakeRoom make_room, Job& job,
                       const v1::JobSpec& spec, StepState& step, const RunFolder& folder,
                       int64_t version)
    : models_(models),
      make_room_(std::move(make_room)),
      job_(job),
      spec_(spec),
      step_(step),
      folder_(folder),
      non_finite_(spec.optimizer().non_finite_steps()),
      version_(version) {}

double PolicyRole::scheduled_lr() const {
  return LearningRate(spec_.optimizer(), std::max(1, step_.number()), step_.total_steps());
}

Future<TokenLogProbs> PolicyRole::LogProbs(std::span<const Sequence> sequences,
                                           double temperature) {
  if (const absl::Status status = CheckSequences(sequences, temperature, models_); !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  make_room_();
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  const auto batch = std::make_shared<PlannedBatch>(sequences, PolicyMesh(spec_),
                                                    spec_.policy().micro_batch_tokens());
  return AskLogProbs(models_.policy, batch, request, step_, "train");
}

Future<BackwardResult> PolicyRole::Backward(std::span<const Sequence> sequences, const Loss& loss) {
  backward_.clear();
  return Accumulate(sequences, loss);
}

Future<BackwardResult> PolicyRole::Accumulate(std::span<const Sequence> sequences,
                                              const Loss& loss) {
  absl::Status status = CheckSequences(sequences, loss.temperature, models_);
  status.Update(CheckLoss(loss));
  status.Update(CheckLossInputs(sequences, loss));
  if (!status.ok()) {
    // The failure is recorded, so that Update() cannot apply a gradient that lacks this part.
    backward_.push_back(Future<std::vector<wire::BackwardReply>>::Failed(status));
    return Future<BackwardResult>::Failed(status);
  }
  make_room_();
  // A job that generates has run these drills already.
  RunDrills(step_.TakeDrills(kDriverRole), 0);
  wire::BackwardRequest request = RequestFor(sequences, loss);
  request.set_accumulate(!backward_.empty());
  request.set_find_non_finite(non_finite_.wants_search());
  *request.mutable_drills() = step_.TakeDrills("policy");
  const auto batch = std::make_shared<PlannedBatch>(sequences, PolicyMesh(spec_),
                                                    spec_.policy().micro_batch_tokens());
  return backward_
      .emplace_back(
          models_.policy.ScatterShared(builtin::Policy::kBackward, batch->Requests(request)))
      .AndThen([batch](const auto& replies) { return SumOverRanks(replies, *batch); });
}

absl::StatusOr<std::vector<wire::BackwardReply>> PolicyRole::AwaitGradient() {
  RH_ASSIGN(auto calls, AllOf(std::exchange(backward_, {})).Get());
  for (const std::vector<wire::BackwardReply>& call : calls) {
    for (const wire::BackwardReply& reply : call)
      step_.RecordPeakMemory("train", reply.memory().peak_bytes());
  }
  // A NaN spreads to all ranks by the end of its call, so only the first such call shows its
  // origin.
  for (std::vector<wire::BackwardReply>& call : calls) {
    if (!std::ranges::all_of(call, &std::string::empty, &wire::BackwardReply::non_finite_parameter))
      return std::move(call);
  }
  return std::move(calls.back());
}

absl::StatusOr<UpdateResult> PolicyRole::Update(std::optional<double> lr, double scale) {
  if (backward_.empty() || !step_.under_way())
    return absl::FailedPreconditionError(
        "an update belongs in a step, after a Backward() of its own");
  if (lr) RH_TRY(CheckRate(*lr));
  RH_TRY(CheckScale(scale));
  RH_ASSIGN(const std::vector<wire::BackwardReply> backward, AwaitGradient());
  make_room_();
  if (scale != 1) {
    wire::ScaleRequest scaling;
    scaling.set_factor(scale);
    RH_TRY(models_.policy.Broadcast(builtin::Policy::kScale, scaling).Get());
  }
  if (spec_.log().gradients()) {
    const fs::path folder = folder_.gradients_folder() / absl::StrCat("update-", version_ + 1);
    RH_TRY(spec_.policy().has_lora() ? Write({}, folder, /*gradient=*/true)
                                     : Write(folder, {}, /*gradient=*/true));
  }

  wire::UpdateRequest request;
  request.set_version(version_ + 1);
  request.set_lr(lr.value_or(scheduled_lr()));
  RH_ASSIGN(const auto ranks, models_.policy.Broadcast(builtin::Policy::kUpdate, request).Get());
  ++version_;

  for (const wire::UpdateReply& rank : ranks) {
    step_.RecordPeakMemory("train", rank.memory().peak_bytes());
    step_.RecordPeakMemory("held", rank.memory().held_bytes());
    if (!rank.unpinned().empty() && !std::exchange(warned_of_pinning_, true))
      job_.Say("warning: some host buffers are pageable, and so slower: " + rank.unpinned());
  }
  if (ranks.front().skipped()) {
    job_.Say(
        absl::StrCat("step ", step_.number(), ": skipped an update whose gradient is not finite"));
    non_finite_.AddSkippedUpdate(step_.number(), backward);
  }
  return UpdateResult{request.lr(), ranks.front().grad_norm(), ranks.front().skipped()};
}

absl::Status PolicyRole::Export(const std::filesystem::path& folder) {
  return Write(std::filesystem::absolute(folder), {}, /*gradient=*/false);
}

absl::Status PolicyRole::ExportResults() {
  return Write(folder_.model_folder(),
               spec_.policy().has_lora() ? folder_.adapter_folder() : fs::path(),
               /*gradient=*/false);
}

absl::Status PolicyRole::Write(const fs::path& model, const fs::path& adapter, bool gradient) {
  RH_TRY(folder_.CheckOwner());
  make_room_();
  wire::ExportRequest request;
  request.set_descriptions(
      PinnedModel::DescriptionsIn(JobFolderIn(folder_.path(), job_.id())).string());
  request.set_folder(model.string());
  request.set_adapter_folder(adapter.string());
  request.set_base_name(spec_.model());
  request.set_base_checksum(models_.weights_checksum);
  request.set_gradient(gradient);
  RH_ASSIGN(const auto ranks, models_.policy.Broadcast(builtin::Policy::kExport, request).Get());
  for (const std::string& aside : ranks.front().set_aside())
    job_.Say(absl::StrCat("files that differed from the exported ones are now in ", aside));
  return absl::OkStatus();
}

}  // namespace rankherd
