// SlotPool assigns numbered slots of a cache. It counts each slot's holders, finds slots by a place
// in the prefix cache's tree, and keeps a slot that nobody holds until its space is needed.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "batch/page_pool.h"

namespace rankherd {

class SlotPool {
 public:
  explicit SlotPool(int64_t capacity) : capacity_(capacity) {}

  // These three work as in PagePool.
  void Reserve(int64_t slots);
  int64_t size() const { return size_; }
  int64_t available() const { return capacity_ - std::ssize(slots_) + std::ssize(idle_); }

  std::optional<int32_t> Find(const TreePlace& place) const;
  int holders(int32_t slot) const { return slots_[slot].holders; }

  // Returns a slot with one holder and no place. One must be available.
  int32_t Take();
  // Moves a held slot to `place`. If another slot is there already, this one gets no place.
  void Place(int32_t slot, const TreePlace& place);
  void Hold(int32_t slot);
  // A slot that is `spent` is the first to be evicted, once it has no holder.
  void Release(int32_t slot, bool spent);
  // Forgets all slots. None may be held.
  void Clear();

 private:
  struct Slot {
    std::optional<TreePlace> place = {};
    int holders = 1;
    // The slot's entry in `idle_`, which is valid while it has no holders.
    std::list<int32_t>::iterator idle = {};
  };

  void Displace(int32_t slot);

  const int64_t capacity_;
  int64_t size_ = 0;
  std::vector<Slot> slots_;
  absl::flat_hash_map<TreePlace, int32_t> by_place_;
  // The slots without holders, in the order of their eviction.
  std::list<int32_t> idle_;
};

}  // namespace rankherd
