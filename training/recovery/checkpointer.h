// Checkpointer saves a run's checkpoints asynchronously, one at a time, while training goes on.
//
// Each rank of the trained models writes its file into a draft folder, from its copy of the state
// in host memory. The driver then commits the draft and prunes old checkpoints. The commit happens
// at the first change of phase after the last file is written. If writing or committing fails, an
// incident is recorded and the save becomes due again.
#pragma once

#include <functional>
#include <future>
#include <optional>

#include "rankherd/driver.h"
#include "training/data/pinned_model.h"
#include "training/roles/model_actors.h"
#include "training/run/run_folder.h"

namespace rankherd {

// Turns the folder `draft` into a committed checkpoint. The files that `manifest` lists must
// already be in `draft`. The model's config and tokenizer files (`descriptions`) are added here.
absl::Status CommitDraft(const fs::path& run, const RunOwner& owner, const fs::path& draft,
                         stored::Checkpoint manifest, const Descriptions& descriptions);

// An error from any method of Checkpointer should end the job. It means, for example, that too many
// saves in a row have failed or that the storage hangs.
class Checkpointer {
 public:
  // `saved_step` is the step of the newest checkpoint, or 0 if there is none. `earlier_keep_every`
  // holds the values that checkpoint.keep_every has had in this run. A checkpoint up to
  // `saved_step` whose step is a multiple of one of them is never pruned.
  Checkpointer(Job& job, const v1::JobSpec& spec, const RunFolder& folder,
               std::vector<int> earlier_keep_every, std::span<const TrainedActors> models,
               int saved_step, Descriptions descriptions);

  // Starts a save if one is due. Call this between steps, with a `state` that describes the current
  // models and lists no files. If another save is in progress, the new one is postponed until the
  // first call after that save has ended. The exception is a step that is a multiple of
  // checkpoint.keep_every, for which this call waits for the other save.
  absl::Status SaveIfDue(const stored::Checkpoint& state);

  // Advances the save in progress, if there is one, without waiting for storage.
  absl::Status Poll();
  // Blocks until no save is in progress.
  absl::Status AwaitIdle();

  // Saves `state`, and blocks until the checkpoint is committed.
  absl::Status SaveNow(const stored::Checkpoint& state);

  // Returns the longest time that a save has taken from start to commit, or zero if no save has
  // succeeded yet.
  absl::Duration longest_save() const { return longest_save_; }

 private:
  struct Save {
    stored::Checkpoint manifest;
    fs::path draft;
    absl::Time started;
    int64_t written_bytes = 0;
    absl::Time polled;
    // The time since the save last made progress.
    absl::Duration stalled_for = {};
    // The result of the commit thread. This future is valid only after all ranks finish writing.
    std::future<absl::StatusOr<std::vector<fs::path>>> commit = {};
    bool stall_reported = false;
  };

  absl::Status Start(const stored::Checkpoint& state);
  absl::Status PollRanks(Save& save);
  absl::Status Conclude(Save save);

  Job& job_;
  const v1::JobSpec& spec_;
  const RunFolder& folder_;
  const std::function<bool(int step)> is_permanent_;
  const std::span<const TrainedActors> models_;
  const Descriptions descriptions_;

  std::optional<Save> save_;
  int saved_step_;
  int started_step_;
  bool due_ = false;
  absl::Time last_started_;
  // The number of consecutive saves that have failed.
  int failures_ = 0;
  absl::Duration longest_save_;
};

}  // namespace rankherd
