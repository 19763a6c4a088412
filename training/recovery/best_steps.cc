#include "training/recovery/best_steps.h"

#include <algorithm>
#include <cmath>

#include "absl/crc/crc32c.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "job/files/data_files.h"

namespace rankherd {
namespace {

uint32_t ConditionsOf(const v1::JobSpec& spec) {
  std::string text = absl::StrCat(spec.validation().temperature(), " ", spec.validation().top_p(),
                                  " ", spec.rollout().max_new_tokens());
  for (const std::string& file : ValidationFiles(spec)) absl::StrAppend(&text, " ", file);
  for (const v1::JobSpec::Reward& reward : spec.reward()) {
    absl::StrAppend(&text, " ", reward.builtin(), reward.python(), reward.model(), reward.pattern(),
                    reward.weight());
  }
  return static_cast<uint32_t>(absl::ComputeCrc32c(text));
}

}  // namespace

bool IsAmongBest(const stored::Checkpoint& state, int step) {
  return std::ranges::count(state.best(), step, &stored::ValidatedStep::step) > 0;
}

void RankAmongBest(const Metrics& validation, const v1::JobSpec& spec, stored::Checkpoint& state) {
  double sum = 0;
  int sources = 0;
  for (const auto& [name, value] : validation.items()) {
    if (!name.starts_with("val-core/") || !absl::StrContains(name, "/reward/mean@") ||
        !value.is_number() || !std::isfinite(value.get<double>()))
      continue;
    sum += value.get<double>();
    ++sources;
  }
  const int count = spec.checkpoint().keep_best();
  if (count == 0 || sources == 0 || state.step() == 0) return;
  const uint32_t conditions = ConditionsOf(spec);
  auto& best = *state.mutable_best();
  stored::ValidatedStep& own = *best.Add();
  own.set_step(state.step());
  own.set_reward(sum / sources);
  own.set_conditions(conditions);
  std::ranges::stable_sort(best, {}, [&](const stored::ValidatedStep& one) {
    return std::pair(one.conditions() != conditions, -one.reward());
  });
  const auto rivals =
      static_cast<int>(std::ranges::count(best, conditions, &stored::ValidatedStep::conditions));
  if (rivals > count) best.DeleteSubrange(count, rivals - count);
}

}  // namespace rankherd
