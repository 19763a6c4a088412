// rankherd-grpo: the driver of a job that names none of its own.
#include "driver/trainer.h"
#include "driver/validation.h"
#include "rankherd/training.h"

namespace rankherd {
namespace {

absl::Status RunGrpo(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  Sampler sampler(*training);
  Trainer trainer(*training, sampler);
  return training->Run({.step = [&](int step) { return trainer.RunStep(step); },
                        .validate = [&](int step) { return Validate(*training, sampler, step); }});
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunGrpo); }
