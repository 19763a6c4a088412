// SampleCollector gives each step its scored samples, and syncs the policy's weights to the
// rollout.
//
// With rollout.max_staleness, training is asynchronous: the collector keeps the groups of later
// steps in flight, and a step takes whichever groups are ready. Each group has a step by which it
// is due, so that none of its tokens is ever too stale. Synchronous training is the case in which
// every group is due in the step that launches it.
#pragma once

#include <map>

#include "recipes/rl/group_choice.h"
#include "recipes/rl/group_pipeline.h"

namespace rankherd {

class SampleCollector {
 public:
  SampleCollector(Training& training, GroupPipeline& pipeline);

  absl::Status Fill(Step& step);

  // Gives the rollout the policy's current weights. An asynchronous job's groups go on with them.
  absl::Status Sync();

 private:
  // A Launch holds the seeds of a group's request, and the step by which the group is due.
  struct Launch {
    int row;
    int step;
    uint32_t round;
    int due;
  };

  // Launches groups until there are `missing` for this step, and enough for the steps ahead.
  absl::Status TopUp(int step, int round, int missing);
  // Waits until `count` groups that `step` may take have reached `stage`, and returns their ids. If
  // scoring fails, an earlier stage returns none, and leaves the error to the wait for kScored.
  absl::StatusOr<std::vector<int64_t>> AwaitGroups(GroupPipeline::Stage stage, int step, int count);
  // Moves the group into `step`, and applies the length penalty. Returns false if it is dropped.
  absl::StatusOr<bool> Admit(int64_t id, Step& step);
  void AdaptLookahead();
  void SaveState();

  Training& training_;
  const v1::JobSpec& spec_;
  GroupPipeline& pipeline_;
  const int per_step_;
  const int staleness_;
  // The number of steps after the current one whose groups are in flight. It is at most
  // `staleness_`, and grows only while steps have to wait.
  int lookahead_;
  bool has_waited_ = false;
  // The groups that have been launched and not yet taken by a step, by their ids.
  std::map<int64_t, GroupInFlight> in_flight_;
  std::map<int64_t, Launch> launches_;
  // The launches that were in flight when an earlier driver of this job finished its last step, by
  // row. Repeating such a request exactly finds the samples that were kept for it.
  std::multimap<int, Launch> interrupted_;
};

}  // namespace rankherd
