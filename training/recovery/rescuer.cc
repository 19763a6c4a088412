// rankherd-rescue is the driver that saves the last finished step of a job that has ended, from the
// state that the surviving workers still hold. See controller/core/rescue.cc.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "actors/trained_model.h"
#include "common/run_files.h"
#include "common/status.h"
#include "rankherd/driver.h"
#include "training/recovery/checkpointer.h"
#include "training/recovery/survivors.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

using Survivors = ActorGroup<builtin::Survivor>;

// The survivors of all gangs with state have an actor for each role. It is empty on a worker that
// never had that role.
struct RescuedRole {
  std::string name;
  Survivors survivors;
  std::vector<wire::SurvivorState> states;
  // This lists, for each survivor, the ranks whose checkpoint files it writes.
  std::vector<std::vector<int>> shares = {};
};

absl::StatusOr<RescuedRole> FindSurvivors(const Gang& gang, const std::string& role) {
  RH_ASSIGN(const Survivors survivors, gang.Create<builtin::Survivor>(role, {}).Get());
  RH_ASSIGN(auto states, survivors.Broadcast(builtin::Survivor::kDescribe, wire::Nothing()).Get());
  return RescuedRole{role, survivors, std::move(states)};
}

// Has the survivors write the role's files into `draft`, and records those files in `manifest`.
absl::Status WriteShards(const RescuedRole& role, const fs::path& draft,
                         stored::Checkpoint& manifest) {
  std::vector<wire::SharesRequest> requests(role.shares.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].set_folder(draft.string());
    requests[i].set_prefix(FilePrefixOf(role.name));
    requests[i].mutable_ranks()->Add(role.shares[i].begin(), role.shares[i].end());
  }
  RH_ASSIGN(const auto replies, role.survivors.Scatter(builtin::Survivor::kSave, requests).Get());
  stored::RoleState state = StateOfRole(manifest, role.name);
  for (const wire::SharesReply& reply : replies) {
    state.mutable_files()->MergeFrom(reply.files());
    if (!reply.files().empty()) state.set_optimizer_steps(reply.optimizer_steps());
  }
  SetStateOfRole(manifest, role.name, std::move(state));
  return absl::OkStatus();
}

// Appends the step's line to metrics.jsonl if that line was still waiting for validation. The job
// that resumes this one will run the validation.
absl::Status AddUnvalidatedLine(const RunFolder& folder, const stored::Checkpoint& state) {
  if (state.unvalidated_metrics().empty() || !state.unwritten_metrics().empty())
    return absl::OkStatus();
  RH_TRY(folder.CutBackTo(/*metrics_step=*/state.step() - 1, /*samples_step=*/state.step()));
  return folder.AppendMetrics(state.unvalidated_metrics());
}

absl::Status Rescue(Job& job) {
  const fs::path run = job.argument();
  RH_TRY(RunFolder::CheckJobOwns(run, job.id()));
  RH_ASSIGN(const Gang gang, job.Spawn({.name = "policy"}));
  std::vector<RescuedRole> roles;
  RH_ASSIGN(RescuedRole policy, FindSurvivors(gang, "policy"));
  stored::Checkpoint manifest = NewestCommitted(policy.states);
  roles.push_back(std::move(policy));
  for (const auto& [name, state] : manifest.roles()) {
    RH_ASSIGN(RescuedRole other, FindSurvivors(gang, name));
    roles.push_back(std::move(other));
  }
  // If no step has changed the weights, nothing is saved, because the run is better started afresh.
  if (manifest.step() > 0 && manifest.idle_steps() == manifest.step()) return absl::OkStatus();
  const CheckpointStore shelf = RunFolder::CheckpointsIn(run);
  if (manifest.step() > 0 && Exists(shelf.PathOf(manifest.step()))) return absl::OkStatus();
  for (RescuedRole& role : roles) {
    auto shares = AssignShardsToSurvivors(role.states, manifest, role.name);
    if (!shares) {
      return absl::DataLossError(
          absl::StrCat("a part of the ", role.name, " is gone, or was in the middle of an update"));
    }
    role.shares = *std::move(shares);
  }
  RH_ASSIGN(const RunFolder folder,
            RunFolder::Claim(run, /*resume=*/true, {job.id(), job.attempt().number},
                             job.attempt().job_start));
  // A failure can be ignored here, because the checkpoint also holds the line.
  AddUnvalidatedLine(folder, manifest).IgnoreError();
  RH_ASSIGN(const Descriptions descriptions, ReadJobsDescriptions(JobFolderIn(run, job.id())));
  const fs::path draft = shelf.NewDraft(manifest.step());
  absl::Status saved;
  for (const RescuedRole& role : roles) {
    if (saved.ok()) saved = WriteShards(role, draft, manifest);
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
