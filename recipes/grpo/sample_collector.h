// SampleCollector gives each step its scored samples, and syncs the policy's weights to the
// rollout.
//
// With rollout.max_staleness, training is asynchronous: generation for the next step starts before
// the current step trains. The next step's prompts are only peeked at, and do not advance the saved
// data position, so a job that resumes from a checkpoint draws them again.
#pragma once

#include <memory>

#include "recipes/grpo/collection.h"

namespace rankherd {

class SampleCollector {
 public:
  explicit SampleCollector(Training& training) : training_(training), spec_(training.spec()) {}

  absl::Status Fill(Step& step);

  // Waits for `call` and returns its result. While it waits, it sends the finished responses of the
  // next step's batch for scoring.
  template <class T>
  absl::StatusOr<T> Await(const Future<T>& call) {
    while (in_flight_ && !call.WaitFor(kAdvancePeriod)) RH_TRY(in_flight_->Advance());
    return call.Get();
  }

  // Waits for any generation in progress, and then syncs the policy's weights to the rollout.
  absl::Status Sync();

 private:
  void Launch(int step, int round, std::vector<Prompt> prompts);
  // Moves the batch into `step`, applies the length penalty, and marks the groups to drop. Returns
  // the number of groups that will be trained on.
  int Admit(Batch batch, Step& step) const;

  Training& training_;
  const v1::JobSpec& spec_;
  std::unique_ptr<Collection> in_flight_;
};

}  // namespace rankherd
