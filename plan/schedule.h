// The learning rate of each step.
#pragma once

#include <span>

#include "plan/variant.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// From the share of the steps after the warm-up that are over, to how much is left of the way from
// optimizer.lr down to its floor.
using Decay = double(double progress);

// The choices for optimizer.schedule.
std::span<const Variant<Decay>> Decays();

// Steps count from 1. As in verl and transformers, a warm-up starts at 0.
double LearningRate(const v1::JobSpec::Optimizer& settings, int step, int total_steps);

}  // namespace rankherd
