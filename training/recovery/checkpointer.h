// Saves a run's checkpoints, one at a time, while it trains.
//
//   idle ──snapshot──▶ ranks write ──▶ commit, prune ──▶ idle
//
// If any of that fails, there is an incident, and the save is due again.
#pragma once

#include <functional>
#include <future>
#include <optional>

#include "actors/policy.h"
#include "rankherd/driver.h"
#include "training/data/pinned_model.h"
#include "training/run/run_folder.h"

namespace rankherd {

// Makes a checkpoint of a draft in which the manifest's files are, and adds the model's
// descriptions.
absl::Status CommitDraft(const fs::path& run, const RunOwner& owner, const fs::path& draft,
                         stored::Checkpoint manifest, const Descriptions& descriptions);

// An error from any method ends the job: too many saves have failed, or the storage hangs.
class Checkpointer {
 public:
  // `saved_step` is that of the newest checkpoint, or 0. What was kept for good up to that step,
  // under any of the run's `earlier_keep_every`, stays.
  Checkpointer(Job& job, const v1::JobSpec& spec, const RunFolder& folder,
               std::vector<int> earlier_keep_every, ActorGroup<builtin::Policy> policy,
               int saved_step, Descriptions descriptions);

  // Between steps. `state` describes the policy as it is now, and has no files. A save that falls
  // due while another is under way is made after the first step that ends when that is over, unless
  // it is to be kept for good: that one waits.
  absl::Status SaveIfDue(const stored::Checkpoint& state);

  // Moves a save along, without waiting for storage.
  absl::Status Poll();

  // Returns once `state` is committed.
  absl::Status SaveNow(const stored::Checkpoint& state);

  // From snapshot to commit. Zero if none has been made.
  absl::Duration longest_save() const { return longest_save_; }

 private:
  struct Save {
    stored::Checkpoint manifest;
    fs::path draft;
    absl::Time started;
    int64_t written_bytes = 0;
    absl::Time polled;
    // Since it last advanced.
    absl::Duration still = {};
    // Valid once the ranks are done.
    std::future<absl::StatusOr<std::vector<fs::path>>> commit = {};
    bool is_named = false;
  };

  absl::Status Start(const stored::Checkpoint& state);
  absl::Status PollRanks(Save& save);
  absl::Status Conclude(Save save);
  absl::Status AwaitIdle();

  Job& job_;
  const v1::JobSpec& spec_;
  const RunFolder& folder_;
  const std::function<bool(int step)> kept_for_good_;
  const ActorGroup<builtin::Policy> policy_;
  const Descriptions descriptions_;

  std::optional<Save> save_;
  int saved_step_;
  int started_step_;
  bool due_ = false;
  absl::Time last_started_;
  // In a row.
  int failures_ = 0;
  absl::Duration longest_save_;
};

}  // namespace rankherd
