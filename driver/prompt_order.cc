#include "driver/prompt_order.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "common/random.h"

namespace rankherd {

std::vector<int> PromptOrder::Next(int count) {
  std::vector<int> step;
  absl::flat_hash_set<int> taken;
  while (std::ssize(step) < count) {
    if (remaining_.empty()) StartEpoch();
    const auto next =
        std::ranges::find_if(remaining_, [&](int prompt) { return !taken.contains(prompt); });
    step.push_back(*next);
    taken.insert(*next);
    remaining_.erase(next);
  }
  return step;
}

void PromptOrder::StartEpoch() {
  remaining_.resize(prompts_);
  std::iota(remaining_.begin(), remaining_.end(), 0);
  // Not std::shuffle, whose result differs between standard libraries.
  for (uint64_t i = prompts_ - 1; shuffle_ && i > 0; --i) {
    std::swap(remaining_[i], remaining_[RandomBits({seed_, epoch_, i}) % (i + 1)]);
  }
  ++epoch_;
}

}  // namespace rankherd
