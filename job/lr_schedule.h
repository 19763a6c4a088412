// The learning rate of each step.
#pragma once

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Steps count from 1. As in verl and transformers, a warm-up starts at 0.
double LearningRate(const v1::JobSpec::Optimizer& settings, int step, int total_steps);

}  // namespace rankherd
