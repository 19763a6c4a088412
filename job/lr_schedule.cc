#include "job/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace rankherd {
namespace {

// Returns the decay factor, where 1 means optimizer.lr and 0 means the minimum rate. `progress` is
// the completed fraction of the steps after the warm-up.
double Decay(std::string_view schedule, double progress) {
  if (schedule == "cosine") return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return schedule == "linear" ? 1 - progress : 1;
}

}  // namespace

double LearningRate(const v1::JobSpec::Optimizer& settings, int step, int total_steps) {
  const double done = step - 1;
  const int warmup = settings.warmup_steps();
  if (done < warmup) return settings.lr() * done / warmup;
  const double progress = (done - warmup) / std::max(1, total_steps - warmup);
  return settings.lr() *
         std::lerp(settings.min_lr_ratio(), 1.0, Decay(settings.schedule(), progress));
}

}  // namespace rankherd
