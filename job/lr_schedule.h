// This file computes the learning-rate schedule.
#pragma once

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Returns the learning rate of `step`, which counts from 1. As in verl and transformers, the first
// step of a warm-up has a rate of 0.
double LearningRate(const v1::JobSpec::Optimizer& settings, int step, int total_steps);

}  // namespace rankherd
