#include "recipes/grpo/group_choice.h"

#include <algorithm>
#include <numeric>

namespace rankherd {

std::optional<std::vector<size_t>> ChooseGroups(std::span<const GroupInFlight> groups, int step,
                                                int count, int per_step) {
  if (std::ranges::count_if(groups, &GroupInFlight::ready) < count) return std::nullopt;
  std::vector<size_t> by_due(groups.size());
  std::iota(by_due.begin(), by_due.end(), 0);
  std::ranges::stable_sort(by_due, {}, [&](size_t index) { return groups[index].due; });

  std::vector<size_t> chosen;
  int left = 0;
  bool has_passed_over = false;
  for (const size_t index : by_due) {
    if (groups[index].ready && std::ssize(chosen) < count) {
      chosen.push_back(index);
      continue;
    }
    has_passed_over = has_passed_over || !groups[index].ready;
    const int earliest_step = step + 1 + left++ / per_step;
    if (has_passed_over && groups[index].due < earliest_step) return std::nullopt;
  }
  std::ranges::sort(chosen);
  return chosen;
}

}  // namespace rankherd
