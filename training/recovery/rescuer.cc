// rankherd-rescue is the driver that saves the last finished step of a job that has ended, from a
// snapshot or from the state that the surviving workers still hold. See controller/core/rescue.cc.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "actors/trained_model.h"
#include "common/run_files.h"
#include "common/status.h"
#include "models/trained_parts.h"
#include "rankherd/driver.h"
#include "storage/checkpoint_writer.h"
#include "training/recovery/checkpointer.h"
#include "training/recovery/snapshot_catalog.h"
#include "training/recovery/survivors.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

using Survivors = ActorGroup<builtin::Survivor>;

// The survivors of all gangs with state have an actor for each role. It is empty on a worker that
// never had that role.
struct RescuedRole {
  // This is unset if no worker has survived.
  std::optional<Survivors> survivors;
  std::vector<wire::SurvivorState> states = {};
  // The files that each survivor writes, and the shards whose files this process writes itself.
  std::vector<wire::SharesRequest> requests = {};
  std::vector<wire::StoredShard> own_shards = {};
};
using RescuedRoles = std::map<std::string, RescuedRole>;

// Adds the policy to `roles`, and the other roles of `step`, unless they are there.
absl::Status FindSurvivors(const Gang& gang, const stored::Checkpoint& step, RescuedRoles& roles) {
  std::vector<std::string> names = {"policy"};
  for (const auto& [name, state] : step.roles()) names.push_back(name);
  for (const std::string& name : names) {
    const auto [entry, is_new] = roles.try_emplace(name);
    if (!is_new || gang.size() == 0) continue;
    RH_ASSIGN(const Survivors survivors, gang.Create<builtin::Survivor>(name, {}).Get());
    entry->second.survivors = survivors;
    RH_ASSIGN(entry->second.states,
              survivors.Broadcast(builtin::Survivor::kDescribe, wire::Nothing()).Get());
  }
  return absl::OkStatus();
}

absl::Status AssignOwnState(const stored::Checkpoint& step, RescuedRoles& roles) {
  for (auto& [name, role] : roles) {
    const auto shares = AssignShardsToSurvivors(role.states, step, name);
    if (!shares) {
      return absl::DataLossError(
          absl::StrCat("a part of the ", name, " is gone, or was in the middle of an update"));
    }
    for (const std::vector<int>& ranks : *shares)
      role.requests.emplace_back().mutable_ranks()->Add(ranks.begin(), ranks.end());
  }
  return absl::OkStatus();
}

void AssignSnapshot(const Snapshot& snapshot, RescuedRoles& roles) {
  for (auto& [name, role] : roles) {
    const std::vector<wire::StoredShard>& shards = snapshot.roles.at(name);
    const std::vector<int> writers = AssignStoredShards(role.states, shards);
    role.requests.assign(role.states.size(), {});
    for (size_t i = 0; i < shards.size(); ++i)
      (writers[i] < 0 ? role.own_shards.emplace_back() : *role.requests[writers[i]].add_shards()) =
          shards[i];
  }
}

// Chooses the newest step that can be saved, and assigns its files. Returns nullopt if there is no
// need to save it.
absl::StatusOr<std::optional<stored::Checkpoint>> PlanRescue(const Gang& gang,
                                                             const CheckpointStore& shelf,
                                                             RescuedRoles& roles) {
  RH_TRY(FindSurvivors(gang, {}, roles));
  std::vector<wire::HeldState> held;
  for (const wire::SurvivorState& survivor : roles.at("policy").states)
    held.push_back(survivor.held());
  stored::Checkpoint step = NewestCommitted(held).state();
  // The survivors finish the snapshot that they are taking before they answer.
  RH_TRY(FindSurvivors(gang, step, roles));
  RH_ASSIGN(const SnapshotCatalog catalog, SnapshotCatalog::Gather(/*lenient=*/true));
  const std::optional<Snapshot> snapshot = catalog.NewestComplete();
  const int snapshot_step = snapshot ? snapshot->step.state().step() : 0;
  const std::vector<int> saved = shelf.Steps().value_or(std::vector<int>());
  const int saved_step = saved.empty() ? 0 : saved.front();

  const absl::Status assigned = AssignOwnState(step, roles);
  const bool takes_snapshot =
      snapshot &&
      (snapshot_step > step.step() ||
       (!assigned.ok() && (snapshot_step == step.step() || snapshot_step > saved_step)));
  if (takes_snapshot) {
    step = snapshot->step.state();
    RH_TRY(FindSurvivors(gang, step, roles));
    AssignSnapshot(*snapshot, roles);
  }
  // If no step has changed the weights, nothing is saved, because the run is better started afresh.
  if (step.step() > 0 && (step.idle_steps() == step.step() || Exists(shelf.PathOf(step.step()))))
    return std::nullopt;
  if (!takes_snapshot) RH_TRY(assigned);
  return step;
}

// Writes the role's files into `draft`, and records those files in `manifest`.
absl::Status WriteShards(const std::string& name, RescuedRole& role, const fs::path& draft,
                         stored::Checkpoint& manifest) {
  stored::RoleState state = StateOfRole(manifest, name);
  for (wire::SharesRequest& request : role.requests) {
    request.set_folder(draft.string());
    request.set_prefix(FilePrefixOf(name));
  }
  if (role.survivors) {
    RH_ASSIGN(const auto replies,
              role.survivors->Scatter(builtin::Survivor::kSave, role.requests).Get());
    for (const wire::SharesReply& reply : replies) {
      state.mutable_files()->MergeFrom(reply.files());
      if (!reply.files().empty()) state.set_optimizer_steps(reply.optimizer_steps());
    }
  }
  for (const wire::StoredShard& shard : role.own_shards) {
    const wire::ModelSource& model = shard.label().model();
    RH_ASSIGN(ModelConfig config, ReadModelConfig(model.folder(), static_cast<Head>(model.head())));
    RH_ASSIGN(*state.add_files(),
              WriteStoredShard(ForTraining(std::move(config), model.trained()), shard, draft));
    state.set_optimizer_steps(shard.label().optimizer_steps());
  }
  SetStateOfRole(manifest, name, std::move(state));
  return absl::OkStatus();
}

// Appends the step's line to metrics.jsonl if that line was still waiting for validation. The job
// that resumes this one will run the validation.
absl::Status AddUnvalidatedLine(const RunFolder& folder, const stored::Checkpoint& state) {
  if (state.unvalidated_metrics().empty() || !state.unwritten_metrics().empty())
    return absl::OkStatus();
  RH_TRY(folder.CutBackTo(/*metrics_step=*/state.step() - 1, /*samples_step=*/state.step(),
                          /*validation_step=*/state.step()));
  return folder.AppendMetrics(state.unvalidated_metrics());
}

absl::Status Rescue(Job& job) {
  const fs::path run = job.argument();
  RH_TRY(RunFolder::CheckJobOwns(run, job.id()));
  RH_ASSIGN(const Gang gang, job.Spawn({.name = "policy"}));
  const CheckpointStore shelf = RunFolder::CheckpointsIn(run);
  RescuedRoles roles;
  RH_ASSIGN(const std::optional<stored::Checkpoint> step, PlanRescue(gang, shelf, roles));
  if (!step) return absl::OkStatus();
  stored::Checkpoint manifest = *step;
  RH_ASSIGN(const RunFolder folder,
            RunFolder::Claim(run, /*resume=*/true, {job.id(), job.attempt().number},
                             job.attempt().job_start));
  // A failure can be ignored here, because the checkpoint also holds the line.
  AddUnvalidatedLine(folder, manifest).IgnoreError();
  RH_ASSIGN(const Descriptions descriptions, ReadJobsDescriptions(JobFolderIn(run, job.id())));
  const fs::path draft = shelf.NewDraft(manifest.step());
  absl::Status saved;
  for (auto& [name, role] : roles) {
    if (saved.ok()) saved = WriteShards(name, role, draft, manifest);
  }
  if (saved.ok()) saved = CommitDraft(run, folder.owner(), draft, manifest, descriptions);
  if (!saved.ok()) {
    RemoveTree(draft).IgnoreError();
    return saved;
  }
  job.Say(absl::StrCat("saved step ", manifest.step(), " for --resume"));
  return absl::OkStatus();
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::Rescue); }
