// Committer records each finished step in the trained models' ranks, which then take its snapshot
// while the next step runs. A step is announced only once its snapshot is stored, so no fault that
// the snapshots cover can lose a step that the user has seen finish.
#pragma once

#include <functional>
#include <future>
#include <optional>
#include <span>

#include "rankherd/driver.h"
#include "training/recovery/snapshot_plan.h"

namespace rankherd {

class Committer {
 public:
  // Without a `plan`, the job takes no snapshots.
  Committer(Job& job, const v1::JobSpec& spec, std::span<const TrainedActors> models,
            std::optional<SnapshotPlan> plan);
  ~Committer();

  bool takes_snapshots() const { return plan_.has_value(); }
  // Tells the user why the job has no snapshots from now on, and frees their memory.
  absl::Status GiveUpSnapshots(std::string_view why);

  // Waits for the previous commit, and begins this one. `announce` is called on another thread when
  // it is complete.
  absl::Status Commit(const wire::FinishedStep& step, std::function<void()> announce);
  // Waits until the latest commit has been announced, and returns its error.
  absl::Status Await();
  // Returns whether Await() would block.
  bool busy() const;

 private:
  using Replies = Future<std::vector<std::vector<wire::CommitReply>>>;

  Job& job_;
  const v1::JobSpec& spec_;
  const std::span<const TrainedActors> models_;
  std::optional<SnapshotPlan> plan_;
  int64_t next_snapshot_;
  std::optional<Replies> replies_;
  std::future<void> announcement_;
};

}  // namespace rankherd
