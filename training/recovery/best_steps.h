// This file chooses the steps whose checkpoints checkpoint.keep_best keeps.
#pragma once

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "rankherd/run.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

inline bool IsAmongBest(const stored::Checkpoint& state, int step) {
  return std::ranges::count(state.best(), step, &stored::ValidatedStep::step) > 0;
}

// Enters the step of `state` into its list of the `count` best, if `validation` earns it a place.
// Of two equally good steps, the earlier one stays.
inline void RankAmongBest(const Metrics& validation, int count, stored::Checkpoint& state) {
  double sum = 0;
  int sources = 0;
  for (const auto& [name, value] : validation.items()) {
    if (!name.starts_with("val-core/") || !absl::StrContains(name, "/reward/mean@") ||
        !value.is_number() || !std::isfinite(value.get<double>()))
      continue;
    sum += value.get<double>();
    ++sources;
  }
  if (count == 0 || sources == 0 || state.step() == 0) return;
  auto& best = *state.mutable_best();
  stored::ValidatedStep& own = *best.Add();
  own.set_step(state.step());
  own.set_reward(sum / sources);
  std::ranges::stable_sort(best, std::greater(), &stored::ValidatedStep::reward);
  while (best.size() > count) best.RemoveLast();
}

}  // namespace rankherd
