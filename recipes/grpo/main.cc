// rankherd-grpo is the default driver. It trains with GRPO any job that names no driver of its own.
#include "rankherd/training.h"
#include "recipes/grpo/trainer.h"
#include "recipes/grpo/validation.h"

namespace rankherd {
namespace {

absl::Status RunGrpo(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  GroupPipeline pipeline(*training);
  SampleCollector collector(*training, pipeline);
  Trainer trainer(*training, collector, pipeline);
  return training->Run(
      {.step = [&](int step) { return trainer.RunStep(step); },
       .validate = [&](int step) { return Validate(*training, collector, pipeline, step); }});
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunGrpo); }
