// WindowPages assigns the pages of the layers that have a sliding window.
//
// Each such page belongs to a page of the prefix cache's tree, and holds the same tokens. A
// sequence holds only those that its window reaches. The others are evicted when their space is
// needed, while the tree keeps its own pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "batch/page_pool.h"
#include "batch/slot_pool.h"

namespace rankherd {

// In these methods, `own` lists the window pages of one sequence. It ends with the sequence's last
// token, and reaches back over at least history() tokens, or to the sequence's start.
class WindowPages {
 public:
  WindowPages(int64_t capacity, int64_t window)
      : slots_(capacity), history_(std::max<int64_t>(1, window - 1)) {}

  SlotPool& slots() { return slots_; }
  const SlotPool& slots() const { return slots_; }
  // Returns the number of earlier tokens that a sequence needs in order to go on.
  int64_t history() const { return history_; }

  bool Has(const TreePlace& token) const;
  // Makes `own` the pages of the end of `table`, whose last history() tokens must be here.
  void Adopt(const PagePool& tree, const BlockTable& table, BlockTable& own);
  // Adds the sequence's next token, and returns whether its keys and values have to be written. If
  // the token starts a page, a slot must be available.
  bool Extend(const TreePlace& token, BlockTable& own);
  // Gives up the pages that have left the window.
  void Slide(BlockTable& own);
  void Release(BlockTable& own);

 private:
  SlotPool slots_;
  const int64_t history_;
  // The number of tokens that have been written to each page, counted from the page's start.
  std::vector<int32_t> filled_;
};

}  // namespace rankherd
