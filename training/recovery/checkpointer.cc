#include "training/recovery/checkpointer.h"

#include <algorithm>
#include <ranges>

#include "absl/time/clock.h"
#include "common/detached.h"
#include "common/durations.h"
#include "common/observer_clock.h"
#include "common/status.h"
#include "common/text.h"
#include "job/gangs.h"
#include "rankherd/progress.h"
#include "storage/checksum.h"
#include "training/recovery/best_steps.h"

namespace rankherd {
namespace {

bool IsMultiple(int step, int every) { return every > 0 && step % every == 0; }

// Records the files that a role's ranks have written, and returns the failure of any rank.
absl::Status AddFiles(const std::string& role, const std::vector<wire::SaveProgress>& ranks,
                      stored::Checkpoint& manifest) {
  absl::Status failure;
  stored::RoleState state = StateOfRole(manifest, role);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].has_non_finite()) {
      failure = absl::OutOfRangeError(absl::StrCat(role == "policy" ? "" : "the " + role + "'s ",
                                                   ranks[rank].non_finite(), " is not finite"));
    }
    if (ranks[rank].has_failure())
      failure.Update(
          absl::InternalError(absl::StrCat(role, "/", rank, " ", ranks[rank].failure())));
    *state.add_files() = ranks[rank].file();
  }
  SetStateOfRole(manifest, role, std::move(state));
  return failure;
}

v1::Error SaveFailure(int step, std::string_view cause) {
  return MakeError(
      v1::Error::STORAGE_FAILED, absl::StrCat("saving step ", step, " failed: ", cause),
      "Check that every node can write to the run folder, and that it has room. Earlier "
      "checkpoints are unharmed.");
}

}  // namespace

absl::Status CommitDraft(const fs::path& run, const RunOwner& owner, const fs::path& draft,
                         stored::Checkpoint manifest, const Descriptions& descriptions) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + draft.string());
  RH_TRY(RunFolder::CheckOwner(run, owner));
  for (const auto& [name, contents] : *descriptions) {
    RH_TRY(MakeFolders((draft / name).parent_path()));
    RH_ASSIGN(ChecksummedFile file, ChecksummedFile::Create(draft / name));
    RH_TRY(file.Write(contents));
    RH_ASSIGN(*manifest.add_files(), file.Finish());
    manifest.mutable_files()->rbegin()->set_name(name);
  }
  manifest.set_format(kCheckpointFormat);
  RH_TRY(RunFolder::SyncLogsIn(run));
  RH_TRY(RunFolder::CheckOwner(run, owner));
  return RunFolder::CheckpointsIn(run).Commit(draft, manifest);
}

Checkpointer::Checkpointer(Job& job, const v1::JobSpec& spec, const RunFolder& folder,
                           std::vector<int> earlier_keep_every,
                           std::span<const TrainedActors> models, int saved_step,
                           Descriptions descriptions)
    : job_(job),
      spec_(spec),
      folder_(folder),
      is_permanent_([now = spec.checkpoint().keep_every(), earlier = std::move(earlier_keep_every),
                     saved_step](int step) {
        return IsMultiple(step, now) ||
               (step <= saved_step &&
                std::ranges::any_of(earlier, std::bind_front(IsMultiple, step)));
      }),
      models_(models),
      descriptions_(std::move(descriptions)),
      saved_step_(saved_step),
      started_step_(saved_step),
      last_started_(absl::Now()) {}

absl::Status Checkpointer::SaveIfDue(const stored::Checkpoint& state) {
  const v1::JobSpec::Checkpoint& settings = spec_.checkpoint();
  if (SavesCheckpoints(spec_) && IsMultiple(state.step(), settings.keep_every())) {
    RH_TRY(AwaitIdle());
    due_ = true;
  }
  due_ =
      due_ ||
      (settings.every() > 0 &&
       state.step() / settings.every() > started_step_ / settings.every()) ||
      (settings.has_interval() && absl::Now() - last_started_ >= DurationOf(settings.interval()));
  RH_TRY(Poll());
  return due_ && !save_ ? Start(state) : absl::OkStatus();
}

absl::Status Checkpointer::SaveNow(const stored::Checkpoint& state) {
  RH_TRY(AwaitIdle());
  while (saved_step_ != state.step()) {
    if (failures_ > 0) absl::SleepFor(absl::Milliseconds(500));
    RH_TRY(Start(state));
    RH_TRY(AwaitIdle());
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::AwaitIdle() {
  while (save_) {
    absl::SleepFor(absl::Milliseconds(10));
    ReportProgress();  // This loop is not a hang, because Poll() enforces timeouts.io.
    RH_TRY(Poll());
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Start(const stored::Checkpoint& state) {
  RH_TRY(folder_.CheckOwner());
  due_ = false;
  started_step_ = state.step();
  last_started_ = absl::Now();

  Save& save = save_.emplace(Save{.manifest = state,
                                  .draft = folder_.checkpoints().NewDraft(state.step()),
                                  .started = last_started_,
                                  .polled = last_started_});
  wire::SaveRequest request;
  request.set_folder(save.draft.string());
  for (const TrainedActors& model : models_) {
    request.set_prefix(FilePrefixOf(model.role.name));
    RH_ASSIGN(const auto replies,
              model.ranks.Broadcast(builtin::TrainedModel::kSave, request).Get());
    stored::RoleState own = StateOfRole(save.manifest, model.role.name);
    own.set_optimizer_steps(replies.front().optimizer_steps());
    SetStateOfRole(save.manifest, model.role.name, std::move(own));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Poll() {
  if (!save_) return absl::OkStatus();
  Save& save = *save_;
  const absl::Duration io_timeout = DurationOf(spec_.timeouts().io());
  // The time added by one poll is capped, because a long gap between two polls may mean that the
  // whole job was suspended and not that the save has stalled.
  const absl::Time now = absl::Now();
  save.stalled_for += std::min(now - std::exchange(save.polled, now), io_timeout / 4);
  if (!save.commit.valid()) RH_TRY(PollRanks(save));
  const bool is_over = save.commit.valid() &&
                       save.commit.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  const bool is_stalled = !is_over && save.stalled_for >= kLongWait;
  if (std::exchange(save.stall_reported, is_stalled) != is_stalled)
    job_.SetWaitingFor(is_stalled ? absl::StrCat("the writing of ", save.draft.string(),
                                                 ", which does not advance")
                                  : "");
  if (is_over) return Conclude(std::move(save));
  if (save.stalled_for < io_timeout) return absl::OkStatus();
  return ToStatus(SaveFailure(save.manifest.step(),
                              absl::StrCat(save.draft.string(), " has not advanced for ",
                                           Rounded(io_timeout), ", which is timeouts.io")));
}

absl::Status Checkpointer::PollRanks(Save& save) {
  std::vector<std::vector<wire::SaveProgress>> by_model;
  for (const TrainedActors& model : models_) {
    RH_ASSIGN(by_model.emplace_back(),
              model.ranks.Broadcast(builtin::TrainedModel::kSaveProgress, wire::Nothing()).Get());
  }
  const auto ranks = std::views::join(by_model);
  int64_t written = 0;
  for (const wire::SaveProgress& rank : ranks)
    written += rank.written_bytes() + (rank.has_file() ? 1 : 0);
  if (std::exchange(save.written_bytes, written) != written)
    save.stalled_for = absl::ZeroDuration();
  const auto is_over = [](const wire::SaveProgress& rank) {
    return rank.outcome_case() != wire::SaveProgress::OUTCOME_NOT_SET;
  };
  if (!std::ranges::all_of(ranks, is_over)) return absl::OkStatus();

  absl::Status failure;
  for (size_t i = 0; i < models_.size(); ++i)
    failure.Update(AddFiles(models_[i].role.name, by_model[i], save.manifest));
  save.stalled_for = absl::ZeroDuration();
  // Everything is captured by value, because the thread may outlive this object.
  save.commit = RunDetached(
      [failure, run = folder_.path(), owner = folder_.owner(), draft = save.draft,
       manifest = save.manifest, descriptions = descriptions_, keep = spec_.checkpoint().keep(),
       is_permanent = is_permanent_]() -> absl::StatusOr<std::vector<fs::path>> {
        absl::Status outcome =
            failure.ok() ? CommitDraft(run, owner, draft, manifest, descriptions) : failure;
        const auto is_kept = [&](int step) {
          return is_permanent(step) || IsAmongBest(manifest, step);
        };
        if (outcome.ok()) return RunFolder::CheckpointsIn(run).Prune(keep, is_kept);
        // The save may have failed because the disk is full, so the draft is removed at once.
        RemoveTree(draft).IgnoreError();
        return outcome;
      });
  return absl::OkStatus();
}

absl::Status Checkpointer::Conclude(Save save) {
  save_.reset();
  const absl::StatusOr<std::vector<fs::path>> outcome = save.commit.get();
  const int step = save.manifest.step();
  if (outcome.ok()) {
    saved_step_ = step;
    failures_ = 0;
    longest_save_ = std::max(longest_save_, absl::Now() - save.started);
    job_.ReportCheckpoint();
    job_.Say(absl::StrCat("saved step ", step));
    for (const fs::path& remains : *outcome)
      job_.Say("an old checkpoint is removed, and the other files that it held are in " +
               remains.string());
    return absl::OkStatus();
  }
  if (absl::IsOutOfRange(outcome.status())) {
    return ToStatus(
        MakeError(v1::Error::NON_FINITE,
                  absl::StrCat("step ", step, " is not saved, as ", outcome.status().message()),
                  "Lower the learning rate."));
  }
  RH_TRY(folder_.CheckOwner());
  due_ = true;
  v1::Error error = SaveFailure(step, outcome.status().message());
  AddEvidence(error, "path", save.draft.string());
  AddEvidence(error, "failures_in_a_row", ++failures_);
  if (failures_ > spec_.checkpoint().max_retries()) return ToStatus(error);
  error.set_step(step);
  error.set_phase("checkpoint");
  folder_.RecordIncident(error);
  job_.Say(absl::StrCat("warning: ", error.summary(), "; it will be tried again"));
  return absl::OkStatus();
}

}  // namespace rankherd
