// Gives each step its scored samples, and keeps the rollout's weights up to date for that.
//
// With rollout.max_staleness, the next step's batch is begun before this step trains. That batch is
// no part of the position in the data, so a job that goes on from a step draws its prompts again.
#pragma once

#include <memory>

#include "recipes/grpo/collection.h"

namespace rankherd {

class SampleCollector {
 public:
  explicit SampleCollector(Training& training) : training_(training), spec_(training.spec()) {}

  absl::Status Fill(Step& step);

  // Like call.Get(), while it keeps the next step's batch moving.
  template <class T>
  absl::StatusOr<T> Await(const Future<T>& call) {
    while (under_way_ && !call.WaitFor(kAdvancePeriod)) RH_TRY(under_way_->Advance());
    return call.Get();
  }

  // Like Rollout::Sync(), likewise.
  absl::Status Sync();

 private:
  void Launch(int step, int round, std::vector<Prompt> prompts);
  // Returns the count of groups that will be trained on.
  int Admit(Batch batch, Step& step) const;

  Training& training_;
  const v1::JobSpec& spec_;
  std::unique_ptr<Collection> under_way_;
};

}  // namespace rankherd
