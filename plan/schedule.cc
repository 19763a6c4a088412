#include "plan/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace rankherd {
namespace {

double NoDecay(double /*progress*/) { return 1; }
double CosineDecay(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }
double LinearDecay(double progress) { return 1 - progress; }

constexpr auto kDecays = std::to_array<Variant<Decay>>(
    {{"constant", NoDecay}, {"cosine", CosineDecay}, {"linear", LinearDecay}});

}  // namespace

std::span<const Variant<Decay>> Decays() { return kDecays; }

double LearningRate(const v1::JobSpec::Optimizer& settings, int step, int total_steps) {
  const double done = step - 1;
  const int warmup = settings.warmup_steps();
  if (done < warmup) return settings.lr() * done / warmup;
  const double progress = (done - warmup) / std::max(1, total_steps - warmup);
  return settings.lr() *
         std::lerp(settings.min_lr_ratio(), 1.0, Choose(Decays(), settings.schedule())(progress));
}

}  // namespace rankherd
