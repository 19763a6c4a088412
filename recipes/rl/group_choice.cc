#include "recipes/rl/group_choice.h"

#include <algorithm>

namespace rankherd {

std::optional<std::vector<size_t>> ChooseGroups(std::span<const GroupInFlight> groups, int step,
                                                int count, int per_step) {
  if (std::ranges::count_if(groups, &GroupInFlight::ready) < count) return std::nullopt;
  std::vector<size_t> chosen;
  int left = 0;
  const GroupInFlight* first_passed_over = nullptr;
  for (size_t index = 0; index < groups.size(); ++index) {
    const GroupInFlight& group = groups[index];
    if (group.ready && std::ssize(chosen) < count) {
      if (first_passed_over != nullptr && first_passed_over->epoch < group.epoch)
        return std::nullopt;
      chosen.push_back(index);
      continue;
    }
    if (!group.ready && first_passed_over == nullptr) first_passed_over = &group;
    const int earliest_step = step + 1 + left++ / per_step;
    if (first_passed_over != nullptr && group.due < earliest_step) return std::nullopt;
  }
  return chosen;
}

}  // namespace rankherd
