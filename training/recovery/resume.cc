#include "training/recovery/resume.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "training/recovery/survivors.h"

namespace rankherd {
namespace {

absl::Status CheckIdentity(const fs::path& checkpoint, const stored::Checkpoint& manifest,
                           const Identity& identity, std::string_view advice) {
  Identity saved(manifest.identity().begin(), manifest.identity().end());
  // Checkpoints in the oldest format record little of the model's config in their manifest, so the
  // rest is read from their config.json.
  if (const absl::StatusOr<ModelConfig> config = ReadModelConfig(checkpoint); config.ok())
    saved.merge(IdentityOf(*config));
  saved.try_emplace("algorithm", "grpo");
  std::vector<std::string> differences;
  for (const auto& [name, now] : identity) {
    const auto then = saved.find(name);
    if (then != saved.end() && then->second != now)
      differences.push_back(absl::StrCat("\n  ", name, " was ", then->second, ", and is ", now));
  }
  if (differences.empty()) return absl::OkStatus();
  return Invalid(checkpoint.string(), " is of another job. ", advice, ":",
                 absl::StrJoin(differences, ""));
}

// Reads a checkpoint's manifest and verifies its files, which are divided among the policy's ranks.
// Returns DATA_LOSS if the checkpoint is damaged.
absl::StatusOr<stored::Checkpoint> ReadAndVerify(const fs::path& checkpoint,
                                                 const ActorGroup<builtin::TrainedModel>& policy) {
  RH_ASSIGN(stored::Checkpoint manifest, ReadManifest(checkpoint));
  wire::VerifyRequest request;
  request.set_folder(checkpoint.string());
  for (const stored::CheckpointFile& file : AllFilesOf(manifest))
    (*request.add_files() = file).clear_pieces();
  RH_ASSIGN(
      const wire::VerifyReply reply,
      policy.Split(builtin::TrainedModel::kVerify, request, &wire::VerifyRequest::mutable_files)
          .Get());
  if (!reply.damage().empty()) return absl::DataLossError(reply.damage(0));
  return manifest;
}

v1::Error Damage(std::string_view what, std::string_view hint) {
  v1::Error error =
      MakeError(v1::Error::STORAGE_FAILED, absl::StrCat("a checkpoint is damaged: ", what), hint);
  error.set_phase("restore");
  return error;
}

// Loads each model from the checkpoint. One that the checkpoint lacks, such as the critic of a job
// that starts from a run of SFT, is reset to its initial weights.
absl::Status Load(std::span<const TrainedActors> models, const fs::path& checkpoint,
                  const stored::Checkpoint& manifest, bool keep_versions) {
  std::vector<Future<std::vector<wire::Nothing>>> loads;
  for (const TrainedActors& model : models) {
    wire::RestoreRequest request;
    *request.mutable_state() = StateOfRole(manifest, model.role.name);
    if (!request.state().files().empty()) request.set_folder(checkpoint.string());
    if (!keep_versions) request.mutable_state()->set_weight_version(0);
    loads.push_back(model.ranks.Broadcast(builtin::TrainedModel::kRestore, request));
  }
  return AwaitAll(loads);
}

struct Refilled {
  stored::Checkpoint state;
  int lost_ranks = 0;
};

// Restores the newest finished step from what the ranks hold, if that is possible for every model.
// `held` has the ranks' states, for each model.
absl::StatusOr<std::optional<Refilled>> RefillFromPeers(
    std::span<const TrainedActors> models, const std::vector<std::vector<wire::HeldState>>& held) {
  Refilled refilled;
  for (const wire::HeldState& rank : std::views::join(held)) {
    if (rank.committed().step() > refilled.state.step()) refilled.state = rank.committed();
  }
  if (refilled.state.step() == 0) return std::nullopt;
  std::vector<wire::RefillRequest> requests;
  for (size_t i = 0; i < models.size(); ++i) {
    const RoleSpec& role = models[i].role;
    const std::optional<PeerRecovery> plan = PlanPeerRecovery(
        held[i], role.mesh, StateOfRole(refilled.state, role.name).weight_version());
    if (!plan) return std::nullopt;
    requests.push_back(plan->refill);
    refilled.lost_ranks += plan->lost_ranks;
  }
  for (size_t i = 0; i < models.size(); ++i)
    RH_TRY(models[i].ranks.Broadcast(builtin::TrainedModel::kRefill, requests[i]).Get());
  return refilled;
}

absl::StatusOr<std::optional<stored::Checkpoint>> RestoreCheckpoint(
    Job& job, const RunFolder& folder, std::span<const TrainedActors> models, int from_step) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo,
                          "reading the checkpoints in " + folder.path().string());
  const CheckpointStore shelf = folder.checkpoints();
  RH_ASSIGN(const std::vector<int> steps, shelf.Steps());
  std::map<int, std::string_view> passed_over;
  for (const int step : steps) {
    passed_over[step] = "abandoned";
    if (from_step > 0 && step != from_step) continue;
    const absl::StatusOr<stored::Checkpoint> manifest =
        ReadAndVerify(shelf.PathOf(step), models.front().ranks);
    if (absl::IsDataLoss(manifest.status())) {
      if (from_step > 0 || step == steps.back()) {
        return ToStatus(Damage(manifest.status().message(),
                               "Put that file back, or choose another with --resume-from. To start "
                               "afresh, pass another --out."));
      }
      const v1::Error error = Damage(manifest.status().message(), "The one before it is used.");
      folder.RecordIncident(error);
      job.Say("warning: " + error.summary());
      passed_over[step] = "damaged";
      continue;
    }
    RH_TRY(manifest);
    RH_TRY(Load(models, shelf.PathOf(step), *manifest, /*keep_versions=*/true));
    passed_over.erase(step);
    for (const auto& [later, why] : passed_over) {
      RH_ASSIGN(const fs::path path, shelf.SetAside(later, why));
      job.Say(absl::StrCat("the checkpoint of step ", later, " is now ", path.string()));
    }
    return *manifest;
  }
  return std::nullopt;
}

}  // namespace

absl::Status CheckResumable(const CheckpointStore& shelf, const Identity& identity, int from_step) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading the run's checkpoints");
  RH_ASSIGN(const std::vector<int> steps, shelf.Steps());
  if (from_step > 0 && std::ranges::count(steps, from_step) == 0) {
    return Invalid(
        "there is no checkpoint of step ", from_step,
        steps.empty() ? ", nor any other" : "; the run has " + absl::StrJoin(steps, ", "));
  }
  for (const int step : steps) {
    const absl::StatusOr<stored::Checkpoint> manifest = ReadManifest(shelf.PathOf(step));
    if (absl::IsDataLoss(manifest.status())) continue;
    RH_TRY(manifest);
    return CheckIdentity(shelf.PathOf(step), *manifest, identity,
                         "Go back to its inputs, or pass another --out");
  }
  return absl::OkStatus();
}

absl::Status CheckStartingPoint(const fs::path& checkpoint, const Identity& identity) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + checkpoint.string());
  const absl::StatusOr<stored::Checkpoint> manifest = ReadManifest(checkpoint);
  if (!manifest.ok()) {
    return Invalid("checkpoint.start_from must be a checkpoint, such as RUN/checkpoints/step-10: ",
                   manifest.status().message());
  }
  return CheckIdentity(
      checkpoint, *manifest, WithoutData(identity),
      "checkpoint.start_from needs the same `model`, and the same trained weights");
}

absl::StatusOr<stored::Checkpoint> RestoreModels(Job& job, const RunFolder& folder,
                                                 std::span<const TrainedActors> models,
                                                 int from_step, const fs::path& start_from) {
  const auto from = [&](std::string_view source, stored::Checkpoint state) {
    if (job.attempt().number > 0) job.ReportRecovered(state.step(), source);
    return state;
  };
  std::vector<std::vector<wire::HeldState>> held;
  for (const TrainedActors& model : models) {
    RH_ASSIGN(held.emplace_back(),
              model.ranks.Broadcast(builtin::TrainedModel::kHeld, wire::Nothing()).Get());
  }
  RH_ASSIGN(const std::optional<Refilled> refilled, RefillFromPeers(models, held));
  if (refilled) {
    return from(refilled->lost_ranks == 0 ? "the policy's own state" : "data-parallel peers",
                refilled->state);
  }
  RH_ASSIGN(const auto restored, RestoreCheckpoint(job, folder, models, from_step));
  if (restored) return from("the checkpoint", *restored);
  absl::StatusOr<stored::Checkpoint> start = stored::Checkpoint();
  if (!start_from.empty()) start = ReadAndVerify(start_from, models.front().ranks);
  if (absl::IsDataLoss(start.status()))
    return ToStatus(Damage(start.status().message(), "Choose another checkpoint.start_from."));
  RH_TRY(start);
  if (!start_from.empty() ||
      std::ranges::any_of(std::views::join(held), &wire::HeldState::weight_version))
    RH_TRY(Load(models, start_from, *start, /*keep_versions=*/false));
  return from("the start", {});
}

}  // namespace rankherd
