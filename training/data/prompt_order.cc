#include "training/data/prompt_order.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "common/random.h"

namespace rankherd {

std::vector<int> PromptOrder::Next(int count) {
  std::vector<int> step;
  absl::flat_hash_set<int> taken;
  for (auto next = returned_.begin(); next != returned_.end() && std::ssize(step) < count;) {
    if (taken.insert(*next).second) {
      step.push_back(*next);
      next = returned_.erase(next);
    } else {
      ++next;
    }
  }
  while (std::ssize(step) < count) {
    if (remaining_.empty()) {
      remaining_ = OrderOf(epochs_++);
      reached_ = 0;
    }
    auto next =
        std::ranges::find_if(remaining_, [&](int prompt) { return !taken.contains(prompt); });
    // All that is left of the epoch may be among the prompts that were drawn again, and then one
    // prompt has to come twice.
    if (next == remaining_.end()) next = remaining_.begin();
    step.push_back(*next);
    taken.insert(*next);
    reached_ = std::max(reached_, prompts_ - static_cast<int>(remaining_.end() - next) + 1);
    remaining_.erase(next);
  }
  return step;
}

std::vector<int> PromptOrder::Peek(int count) const {
  if (returned_.empty() && count <= std::ssize(remaining_))
    return {remaining_.begin(), remaining_.begin() + count};
  return PromptOrder(*this).Next(count);
}

int64_t PromptOrder::drawn() const {
  return static_cast<int64_t>(epochs_) * prompts_ - std::ssize(remaining_) - std::ssize(returned_);
}

stored::DataPosition PromptOrder::Position(const std::vector<int>& unfinished) const {
  stored::DataPosition position;
  if (epochs_ == 0) return position;
  position.mutable_unfinished()->Add(unfinished.begin(), unfinished.end());
  position.mutable_unfinished()->Add(returned_.begin(), returned_.end());
  position.set_epochs(static_cast<int64_t>(epochs_));
  position.set_reached(reached_);
  position.mutable_passed_over()->Add(remaining_.begin(), remaining_.end() - (prompts_ - reached_));
  return position;
}

void PromptOrder::Seek(const stored::DataPosition& position) {
  epochs_ = position.epochs();
  reached_ = position.reached();
  remaining_.assign(position.passed_over().begin(), position.passed_over().end());
  returned_.assign(position.unfinished().begin(), position.unfinished().end());
  if (epochs_ == 0) return;
  const std::deque<int> order = OrderOf(epochs_ - 1);
  remaining_.insert(remaining_.end(), order.begin() + std::min(reached_, prompts_), order.end());
}

std::deque<int> PromptOrder::OrderOf(uint64_t epoch) const {
  std::deque<int> order(prompts_);
  std::iota(order.begin(), order.end(), 0);
  // The Fisher-Yates shuffle is written out because the result of std::shuffle differs between
  // standard libraries.
  for (uint64_t i = prompts_ - 1; shuffle_ && i > 0; --i)
    std::swap(order[i], order[RandomBits({seed_, epoch, i}) % (i + 1)]);
  return order;
}

}  // namespace rankherd
