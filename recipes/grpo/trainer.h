// Trainer runs one GRPO step: it collects samples, computes advantages and updates the policy.
#pragma once

#include <span>

#include "recipes/grpo/learning_monitor.h"
#include "recipes/grpo/reporter.h"
#include "recipes/grpo/sample_collector.h"

namespace rankherd {

class Trainer {
 public:
  Trainer(Training& training, SampleCollector& collector, GroupPipeline& pipeline)
      : training_(training),
        spec_(training.spec()),
        collector_(collector),
        pipeline_(pipeline),
        reporter_(training),
        monitor_(spec_) {}

  absl::StatusOr<StepResult> RunStep(int number);

 private:
  void AddAdvantages(Step& step) const;
  template <class Model>
  absl::Status AddLogProbs(Step& step, Model& model, std::vector<float> Sample::* field);
  absl::Status Train(Step& step);
  absl::Status TrainOn(Step& step, std::span<Sample> mini_batch);
  size_t MiniBatchSamples() const;

  Training& training_;
  const v1::JobSpec& spec_;
  SampleCollector& collector_;
  GroupPipeline& pipeline_;
  Reporter reporter_;
  LearningMonitor monitor_;
};

}  // namespace rankherd
