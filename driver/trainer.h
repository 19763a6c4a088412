// One step of GRPO.
#pragma once

#include <span>

#include "driver/guards.h"
#include "driver/reporter.h"
#include "driver/sampler.h"

namespace rankherd {

class Trainer {
 public:
  Trainer(Training& training, Sampler& sampler)
      : training_(training),
        spec_(training.spec()),
        sampler_(sampler),
        reporter_(training),
        guards_(spec_) {}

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
  Sampler& sampler_;
  Reporter reporter_;
  Guards guards_;
};

}  // namespace rankherd
