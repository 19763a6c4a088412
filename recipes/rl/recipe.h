// RlRecipe is what the reinforcement-learning algorithms share. It collects each step's scored
// samples, trains the policy on their advantages, validates and reports. An algorithm supplies the
// part in between, which turns rewards into advantages and orders the updates.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "recipes/rl/learning_monitor.h"
#include "recipes/rl/reporter.h"
#include "recipes/rl/sample_collector.h"

namespace rankherd {

class RlRecipe {
 public:
  explicit RlRecipe(Training& training);

  // Runs the job's steps. Each calls `learn` once its samples have their rewards.
  absl::Status Run(const std::function<absl::Status(Step&)>& learn);

  Training& training() { return training_; }
  const v1::JobSpec& spec() const { return spec_; }

  // Returns the samples as sequences, with the loss weights of one update over all of them.
  std::vector<Sequence> Sequences(const Step& step, std::span<const Sample> samples) const;

  // Waits for `call`, while the groups of later steps move on.
  template <class T>
  absl::StatusOr<T> Await(const Future<T>& call) {
    return pipeline_.Await(call);
  }
  // Waits for `call`, and stores its lists in `field` of the step's trained samples.
  absl::Status Store(const Future<TokenLogProbs>& call, Step& step,
                     std::vector<float> Sample::* field);

  // This enters the phase "reference", and does nothing else if the job has no reference.
  absl::Status AddReferenceLogProbs(Step& step);
  // This enters the training phase. The first backward pass gives the old log-probs of its samples,
  // so they get a pass of their own only with several mini-batches, or if they are `needed_now`.
  absl::Status AddOldLogProbs(Step& step, bool needed_now = false);

  // Returns the samples of each of the step's updates, over all update epochs.
  std::vector<std::span<Sample>> MiniBatches(Step& step) const;
  // Returns the loss that the job's keys under `grpo` describe.
  Loss PolicyLoss() const;
  // Waits for `backward`, which is the policy's backward pass on `mini_batch`, and applies it.
  absl::Status UpdatePolicy(const Future<BackwardResult>& backward, Step& step,
                            std::span<Sample> mini_batch);

 private:
  absl::StatusOr<StepResult> RunStep(int number, const std::function<absl::Status(Step&)>& learn);
  size_t MiniBatchSamples() const;

  Training& training_;
  const v1::JobSpec& spec_;
  GroupPipeline pipeline_;
  SampleCollector collector_;
  Reporter reporter_;
  LearningMonitor monitor_;
};

}  // namespace rankherd
