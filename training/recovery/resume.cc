#include "training/recovery/resume.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "storage/snapshot.h"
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
  std::vector<Future<std::vector<wire::RestoreReply>>> loads;
  for (const TrainedActors& model : models) {
    wire::RestoreRequest request;
    *request.mutable_state() = StateOfRole(manifest, model.role.name);
    if (!request.state().files().empty()) request.set_folder(checkpoint.string());
    if (!keep_versions) request.mutable_state()->set_weight_version(0);
    loads.push_back(model.ranks.Broadcast(builtin::TrainedModel::kRestore, request));
  }
  return AwaitAll(loads);
}

// Returns the newest finished step if every rank of every model still has its state.
absl::StatusOr<std::optional<wire::FinishedStep>> StepOfOwnState(
    std::span<const TrainedActors> models) {
  std::vector<wire::HeldState> all;
  std::vector<std::set<int64_t>> versions;
  for (const TrainedActors& model : models) {
    RH_ASSIGN(const auto ranks,
              model.ranks.Broadcast(builtin::TrainedModel::kHeld, wire::Nothing()).Get());
    versions.emplace_back();
    for (const wire::HeldState& rank : ranks)
      versions.back().insert(all.emplace_back(rank).weight_version());
  }
  wire::FinishedStep step = NewestCommitted(all);
  if (step.state().step() == 0) return std::nullopt;
  for (size_t i = 0; i < models.size(); ++i) {
    if (versions[i] != std::set{StateOfRole(step.state(), models[i].role.name).weight_version()})
      return std::nullopt;
  }
  return step;
}

// Returns a request for each of the model's ranks, with the shards that the rank must read.
std::vector<wire::RestoreRequest> RequestsFor(const TrainedActors& model,
                                              const Snapshot& snapshot) {
  const std::vector<wire::StoredShard>& shards = snapshot.roles.at(model.role.name);
  const WeightLayout stored = ShardLayout(model.config, shards.front().label()).weights();
  wire::RestoreRequest common;
  common.set_from_snapshot(true);
  *common.mutable_state() = StateOfRole(snapshot.step.state(), model.role.name);
  common.mutable_state()->set_optimizer_steps(shards.front().label().optimizer_steps());
  std::vector<wire::RestoreRequest> requests(model.ranks.size(), common);
  const Mesh& mesh = model.role.mesh;
  for (int first = 0; first < mesh.ranks(); first += mesh.stage_ranks()) {
    const ShardLayout stage(model.config, Partition::OfOptimizer(mesh), first);
    for (int rank = first; rank < first + mesh.stage_ranks(); ++rank) {
      std::set<int> sources;
      for (size_t block = 0; block < stage.blocks(); ++block) {
        if (!stage.weights().Holds(block)) continue;
        for (const Overlap& overlap : OverlapsOf(stage.weights(), rank, stored, block))
          sources.insert(overlap.rank);
      }
      for (const int source : sources) *requests[rank].add_shards() = shards[source];
    }
  }
  return requests;
}

// Returns false if the snapshot turns out to be damaged. The models then have no state.
absl::StatusOr<bool> RestoreSnapshot(Job& job, std::span<const TrainedActors> models,
                                     const Snapshot& snapshot) {
  std::vector<Future<std::vector<wire::RestoreReply>>> loads;
  for (const TrainedActors& model : models)
    loads.push_back(
        model.ranks.Scatter(builtin::TrainedModel::kRestore, RequestsFor(model, snapshot)));
  RH_ASSIGN(const auto replies, AllOf(std::move(loads)).Get());
  for (const wire::RestoreReply& reply : std::views::join(replies)) {
    if (reply.damage().empty()) continue;
    job.Say(absl::StrCat("warning: the snapshot of step ", snapshot.step.state().step(),
                         " cannot be used: ", reply.damage()));
    return false;
  }
  return true;
}

// Restores the models from the ranks' own state or from a snapshot, if either is complete. It sets
// `source` to a description of the one that it has used.
absl::StatusOr<std::optional<wire::FinishedStep>> RestoreFromMemory(
    Job& job, const RunFolder& folder, std::span<const TrainedActors> models,
    SnapshotPlan* snapshots, std::string_view& source) {
  const std::optional<Snapshot> snapshot =
      snapshots != nullptr ? snapshots->catalog.NewestComplete() : std::nullopt;
  RH_ASSIGN(std::optional<wire::FinishedStep> step, StepOfOwnState(models));
  source = "the policy's own state";
  if (!step && snapshot) {
    const DeclaredWait wait(DeclaredWait::Limit::kIo, "listing the run's checkpoints");
    // A checkpoint is newer if the job has moved without its snapshots.
    RH_ASSIGN(const std::vector<int> saved, folder.checkpoints().Steps());
    if (saved.empty() || saved.front() <= snapshot->step.state().step()) {
      RH_ASSIGN(const bool is_intact, RestoreSnapshot(job, models, *snapshot));
      if (is_intact) step = snapshot->step;
      source = "the snapshot";
    }
  }
  if (snapshots != nullptr) {
    // The fault may have struck before the newest snapshot reached the buddies. The one before it
    // is then still needed in case a node is lost.
    for (const std::optional<Snapshot>& kept : {snapshot, snapshots->catalog.NewestComplete(2)}) {
      if (step && kept) snapshots->kept.push_back(kept->number);
    }
    RH_TRY(snapshots->catalog.KeepOnly(snapshots->kept));
  }
  return step;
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

absl::StatusOr<wire::FinishedStep> RestoreModels(Job& job, const RunFolder& folder,
                                                 std::span<const TrainedActors> models,
                                                 SnapshotPlan* snapshots, int from_step,
                                                 const fs::path& start_from) {
  const bool is_restart = job.attempt().number > 0;
  const auto from = [&](std::string_view source, stored::Checkpoint state) {
    if (is_restart) job.ReportRecovered(state.step(), source);
    wire::FinishedStep step;
    *step.mutable_state() = std::move(state);
    return step;
  };
  if (is_restart) {
    std::string_view source;
    RH_ASSIGN(const auto kept, RestoreFromMemory(job, folder, models, snapshots, source));
    if (kept) {
      job.ReportRecovered(kept->state().step(), source);
      return *kept;
    }
  }
  RH_ASSIGN(const auto restored, RestoreCheckpoint(job, folder, models, from_step));
  if (restored) return from("the checkpoint", *restored);
  absl::StatusOr<stored::Checkpoint> start = stored::Checkpoint();
  if (!start_from.empty()) start = ReadAndVerify(start_from, models.front().ranks);
  if (absl::IsDataLoss(start.status()))
    return ToStatus(Damage(start.status().message(), "Choose another checkpoint.start_from."));
  RH_TRY(start);
  if (!start_from.empty() || is_restart)
    RH_TRY(Load(models, start_from, *start, /*keep_versions=*/false));
  return from("the start", {});
}

}  // namespace rankherd
