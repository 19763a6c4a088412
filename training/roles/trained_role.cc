#include "training/roles/trained_role.h"

#include <algorithm>
#include <utility>

#include "common/actor_names.h"
#include "common/status.h"
#include "job/lr_schedule.h"
#include "storage/checkpoint.h"
#include "training/data/pinned_model.h"
#include "training/roles/call_checks.h"

namespace rankherd {
namespace {

int64_t CountLiveTargets(std::span<const Sequence> sequences) {
  int64_t live = 0;
  for (const Sequence& sequence : sequences) {
    for (size_t i = 0; i < sequence.weights.size(); ++i)
      live += sequence.IsTarget(i) && sequence.weights[i] != 0 ? 1 : 0;
  }
  return live;
}

absl::StatusOr<TrainedRole::Gradient> SumOverRanks(const std::vector<wire::BackwardReply>& replies,
                                                   const PlannedBatch& batch) {
  TrainedRole::Gradient sum;
  std::vector<wire::LogProbs> outputs;
  outputs.reserve(replies.size());
  for (const wire::BackwardReply& reply : replies) {
    for (const auto& [name, value] : reply.metrics()) sum.metrics[name] += value;
    outputs.push_back(reply.logprobs());
  }
  RH_ASSIGN(sum.outputs, batch.BySequence(outputs));
  return sum;
}

// Returns SILENT_CORRUPTION if some of a role's replicas have come out of an update with other
// bits.
absl::Status CheckReplicasAgree(const std::string& role,
                                const std::vector<wire::UpdateReply>& ranks) {
  const auto found = std::ranges::find_if(ranks, &wire::UpdateReply::has_disagreement);
  if (found == ranks.end()) return absl::OkStatus();
  const wire::UpdateReply::Disagreement& disagreement = found->disagreement();
  v1::Error error = Corruption("", "replicas", disagreement.tensor());
  for (const int rank : disagreement.ranks()) {
    v1::ActorRef& culprit = *error.add_culprits();
    culprit.set_role(role);
    culprit.set_rank(rank);
  }
  const bool is_tie = disagreement.ranks_size() == disagreement.replicas();
  error.set_summary(
      absl::StrCat(ListActors({error.culprits().begin(), error.culprits().end()}),
                   " came out of an update with ",
                   is_tie ? "different values of " : "other values than most replicas of ",
                   disagreement.tensor(), is_tie ? ", and no majority shows which are right" : ""));
  return ToStatus(error);
}

}  // namespace

Observer ObserveGap(SamplerGap& gap, std::span<const Sequence> sequences, const PlannedBatch& batch,
                    SamplerGap::Pass pass) {
  return [&gap, pass, keys = SamplerGap::KeysOf(sequences),
          replicas = batch.Replicas()](const TokenLogProbs& outputs) {
    for (size_t i = 0; i < outputs.size(); ++i)
      gap.AddTrained(keys[i], {replicas[i], pass.version, pass.temperature}, outputs[i]);
  };
}

TrainedRole::TrainedRole(const RoleContext& context, const TrainedActors& actors, int64_t version)
    : context_(context),
      actors_(actors),
      non_finite_(actors.role.name, context.spec.optimizer().non_finite_steps()),
      version_(version) {}

double TrainedRole::scheduled_lr() const {
  v1::JobSpec::Optimizer optimizer = context_.spec.optimizer();
  if (!is_policy()) optimizer.set_lr(context_.spec.critic().lr());
  return LearningRate(optimizer, std::max(1, context_.step.number()), context_.step.total_steps());
}

Future<TrainedRole::Gradient> TrainedRole::Accumulate(const absl::Status& checks,
                                                      std::span<const Sequence> sequences,
                                                      wire::BackwardRequest request) {
  if (!checks.ok()) {
    backward_.push_back(Future<std::vector<wire::BackwardReply>>::Failed(checks));
    return Future<Gradient>::Failed(checks);
  }
  context_.make_room();
  // A job that generates has run these drills already.
  RunDrills(context_.step.TakeDrills(kDriverRole), 0);
  request.set_live_targets(CountLiveTargets(sequences));
  request.set_accumulate(!backward_.empty());
  request.set_find_non_finite(non_finite_.wants_search());
  *request.mutable_drills() = context_.step.TakeDrills(name());
  const std::shared_ptr<const PlannedBatch> batch =
      PlanFor(actors_, sequences, is_policy() ? context_.routing : nullptr);
  const Observer observe =
      is_policy() ? ObserveGap(context_.gap, sequences, *batch,
                               {.version = version_, .temperature = request.temperature()})
                  : nullptr;
  return backward_
      .emplace_back(
          actors_.ranks.ScatterShared(builtin::TrainedModel::kBackward, batch->Requests(request)))
      .AndThen([batch, observe](const auto& replies) {
        absl::StatusOr<Gradient> sum = SumOverRanks(replies, *batch);
        if (observe && sum.ok()) observe(sum->outputs);
        return sum;
      });
}

absl::StatusOr<std::vector<wire::BackwardReply>> TrainedRole::AwaitGradient() {
  RH_ASSIGN(auto calls, AllOf(std::exchange(backward_, {})).Get());
  for (const std::vector<wire::BackwardReply>& call : calls) {
    for (const wire::BackwardReply& reply : call)
      context_.step.RecordPeakMemory(memory_name(), reply.memory().peak_bytes());
  }
  // A NaN spreads to all ranks by the end of its call, so only the first such call shows its
  // origin.
  for (std::vector<wire::BackwardReply>& call : calls) {
    if (!std::ranges::all_of(call, &std::string::empty, &wire::BackwardReply::non_finite_parameter))
      return std::move(call);
  }
  return std::move(calls.back());
}

absl::StatusOr<UpdateResult> TrainedRole::Update(std::optional<double> lr, double scale) {
  StepState& step = context_.step;
  if (backward_.empty() || !step.under_way())
    return absl::FailedPreconditionError(
        "an update belongs in a step, after a Backward() of its own");
  if (lr) RH_TRY(CheckRate(*lr));
  RH_TRY(CheckScale(scale));
  RH_ASSIGN(const std::vector<wire::BackwardReply> backward, AwaitGradient());
  context_.make_room();
  if (scale != 1) {
    wire::ScaleRequest scaling;
    scaling.set_factor(scale);
    RH_TRY(actors_.ranks.Broadcast(builtin::TrainedModel::kScale, scaling).Get());
  }
  if (context_.spec.log().gradients()) {
    const fs::path folder = context_.folder.gradients_folder() /
                            absl::StrCat(FilePrefixOf(name()), "update-", version_ + 1);
    RH_TRY(actors_.config.lora ? Write({}, folder, /*gradient=*/true)
                               : Write(folder, {}, /*gradient=*/true));
  }

  wire::UpdateRequest request;
  request.set_version(version_ + 1);
  request.set_lr(lr.value_or(scheduled_lr()));
  RH_ASSIGN(const auto ranks,
            actors_.ranks.Broadcast(builtin::TrainedModel::kUpdate, request).Get());
  ++version_;
  RH_TRY(CheckReplicasAgree(name(), ranks));
  step.AddSeconds(kSnapshotTiming,
                  std::ranges::max(ranks, {}, &wire::UpdateReply::snapshot_wait_seconds)
                      .snapshot_wait_seconds());

  for (size_t index = 0; index < ranks.size(); ++index) {
    const wire::UpdateReply& rank = ranks[index];
    step.RecordPeakMemory(memory_name(), rank.memory().peak_bytes());
    step.RecordPeakMemory("held", rank.memory().held_bytes());
    if (!rank.unpinned().empty() && !std::exchange(warned_of_pinning_, true))
      context_.job.Say("warning: some host buffers are pageable, and so slower: " +
                       rank.unpinned());
    if (!rank.gpu_warning().empty() && !std::exchange(warned_of_gpu_, true))
      context_.job.Say(absl::StrCat("warning: ", name(), "/", index, ": ", rank.gpu_warning()));
  }
  if (ranks.front().skipped()) {
    context_.job.Say(absl::StrCat("step ", step.number(), ": skipped an update",
                                  is_policy() ? "" : " of the " + name(),
                                  " whose gradient is not finite"));
    non_finite_.AddSkippedUpdate(step.number(), backward);
  }
  return UpdateResult{request.lr(), ranks.front().grad_norm(), ranks.front().skipped()};
}

absl::Status TrainedRole::Write(const fs::path& model, const fs::path& adapter, bool gradient) {
  RH_TRY(context_.folder.CheckOwner());
  context_.make_room();
  wire::ExportRequest request;
  if (actors_.role.model.empty()) {
    request.set_descriptions(
        PinnedModel::DescriptionsIn(JobFolderIn(context_.folder.path(), context_.job.id()))
            .string());
  }
  request.set_folder(model.string());
  request.set_adapter_folder(adapter.string());
  request.set_base_name(context_.spec.model());
  request.set_base_checksum(actors_.weights_checksum);
  request.set_gradient(gradient);
  RH_ASSIGN(const auto ranks,
            actors_.ranks.Broadcast(builtin::TrainedModel::kExport, request).Get());
  for (const std::string& aside : ranks.front().set_aside())
    context_.job.Say(absl::StrCat("files that differed from the exported ones are now in ", aside));
  return absl::OkStatus();
}

}  // namespace rankherd
