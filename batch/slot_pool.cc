#include "batch/slot_pool.h"

#include <algorithm>
#include <utility>

namespace rankherd {

void SlotPool::Reserve(int64_t slots) { size_ = std::clamp(slots, size_, capacity_); }

std::optional<int32_t> SlotPool::Find(const TreePlace& place) const {
  const auto found = by_place_.find(place);
  return found == by_place_.end() ? std::nullopt : std::optional(found->second);
}

int32_t SlotPool::Take() {
  if (std::ssize(slots_) < size_ || idle_.empty()) {
    slots_.emplace_back();
    Reserve(std::ssize(slots_));
    return static_cast<int32_t>(slots_.size()) - 1;
  }
  const int32_t slot = idle_.front();
  Hold(slot);
  Displace(slot);
  return slot;
}

void SlotPool::Displace(int32_t slot) {
  if (const auto place = std::exchange(slots_[slot].place, std::nullopt)) by_place_.erase(*place);
}

void SlotPool::Place(int32_t slot, const TreePlace& place) {
  Displace(slot);
  if (by_place_.try_emplace(place, slot).second) slots_[slot].place = place;
}

void SlotPool::Hold(int32_t slot) {
  if (slots_[slot].holders++ == 0) idle_.erase(slots_[slot].idle);
}

void SlotPool::Release(int32_t slot, bool spent) {
  Slot& own = slots_[slot];
  if (--own.holders == 0)
    own.idle = idle_.insert(spent || !own.place ? idle_.begin() : idle_.end(), slot);
}

void SlotPool::Clear() {
  size_ = 0;
  slots_.clear();
  by_place_.clear();
  idle_.clear();
}

}  // namespace rankherd
