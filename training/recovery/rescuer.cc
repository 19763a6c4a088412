// rankherd-rescue is the driver that saves the last finished step of a job that has ended, from the
// state that the policy's surviving workers still hold. See controller/core/rescue.cc.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "actors/policy.h"
#include "common/run_files.h"
#include "common/status.h"
#include "rankherd/driver.h"
#include "training/recovery/checkpointer.h"
#include "training/recovery/survivors.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

using Survivors = ActorGroup<builtin::Survivor>;

// Has survivor i write the checkpoint files of the ranks in `shares[i]` into `draft`, and records
// those files in `manifest`.
absl::Status WriteShards(const Survivors& survivors, const std::vector<std::vector<int>>& shares,
                         const fs::path& draft, stored::Checkpoint& manifest) {
  std::vector<wire::SharesRequest> requests(shares.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    requests[i].set_folder(draft.string());
    requests[i].mutable_ranks()->Add(shares[i].begin(), shares[i].end());
  }
  RH_ASSIGN(const auto replies, survivors.Scatter(builtin::Survivor::kSave, requests).Get());
  for (const wire::SharesReply& reply : replies) {
    manifest.mutable_files()->MergeFrom(reply.files());
    if (!reply.files().empty()) manifest.set_optimizer_steps(reply.optimizer_steps());
  }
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
  RH_ASSIGN(const Survivors survivors, gang.Create<builtin::Survivor>("policy", {}).Get());
  RH_ASSIGN(const auto states,
            survivors.Broadcast(builtin::Survivor::kDescribe, wire::Nothing()).Get());
  stored::Checkpoint manifest = NewestCommitted(states);
  // If no step has changed the weights, nothing is saved, because the run is better started afresh.
  if (manifest.step() > 0 && manifest.idle_steps() == manifest.step()) return absl::OkStatus();
  const CheckpointStore shelf = RunFolder::CheckpointsIn(run);
  if (manifest.step() > 0 && Exists(shelf.PathOf(manifest.step()))) return absl::OkStatus();
  const auto shares = AssignShardsToSurvivors(states, manifest);
  if (!shares) {
    return absl::DataLossError("a part of the policy is gone, or was in the middle of an update");
  }
  RH_ASSIGN(const RunFolder folder,
            RunFolder::Claim(run, /*resume=*/true, {job.id(), job.attempt().number},
                             job.attempt().job_start));
  // A failure can be ignored here, because the checkpoint also holds the line.
  AddUnvalidatedLine(folder, manifest).IgnoreError();
  RH_ASSIGN(const Descriptions descriptions, ReadJobsDescriptions(JobFolderIn(run, job.id())));
  const fs::path draft = shelf.NewDraft(manifest.step());
  absl::Status saved = WriteShards(survivors, *shares, draft, manifest);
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
