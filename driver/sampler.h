// Gives each step its scored samples, and keeps the rollout's weights up to date for that.
//
// With rollout.max_staleness, the next step's batch is begun before this step trains. That batch is
// no part of the position in the data, so a job that goes on from a step draws its prompts again.
#pragma once

#include <memory>

#include "driver/collection.h"
#include "driver/phases.h"
#include "driver/prompt_order.h"

namespace rankherd {

class Sampler {
 public:
  explicit Sampler(const GrpoContext& context)
      : context_(context),
        order_(context.inputs.prompt_count(), context.spec.seed(), context.spec.data().shuffle()) {}

  void Seek(const stored::DataPosition& position) { order_.Seek(position); }
  // After the prompts of the last step that was filled.
  const stored::DataPosition& position() const { return position_; }

  absl::Status Fill(Step& step, Phases& phases);

  // Like call.Get(), while it keeps the next step's batch moving.
  template <class T>
  absl::StatusOr<T> Await(const Future<T>& call) {
    while (under_way_ && !call.WaitFor(kAdvancePeriod)) RH_TRY(under_way_->Advance());
    return call.Get();
  }

  // For batches other than the steps' own. Sync() returns the peak of memory.
  absl::StatusOr<int64_t> Sync(int64_t weight_version, const Drills& drills = {});
  absl::StatusOr<Batch> Collect(Order order);
  FailureBudget NewBudget(int samples) { return {.id = ++budgets_, .samples = samples}; }

  // The job's, for training.
  wire::Sampling Settings() const;

 private:
  absl::Status SyncFor(Step& step);
  absl::Status Launch(int for_step, int round, int prompts, int in_step);
  // Returns the count of groups that will be trained on.
  int Admit(Batch batch, Step& step) const;

  const GrpoContext& context_;
  PromptOrder order_;
  stored::DataPosition position_;
  std::unique_ptr<Collection> under_way_;
  int64_t budgets_ = 0;
  int64_t loaded_version_ = 0;
};

}  // namespace rankherd
