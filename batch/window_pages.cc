#include "batch/window_pages.h"

#include <utility>

namespace rankherd {

bool WindowPages::Has(const TreePlace& token) const {
  const std::optional<int32_t> page = slots_.Find({token.page, 0});
  return page && filled_[*page] >= token.tokens;
}

void WindowPages::Adopt(const PagePool& tree, const BlockTable& table, BlockTable& own) {
  BlockTable adopted;
  int64_t tokens = 0;
  for (auto run = table.rbegin(); run != table.rend() && tokens < history_; ++run) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the caller has checked with Has().
    const int32_t page = slots_.Find({tree.PlaceOf(*run).page, 0}).value();
    slots_.Hold(page);
    adopted.push_back({page, run->tokens});
    tokens += run->tokens;
  }
  std::ranges::reverse(adopted);
  for (const PageRun& run : std::exchange(own, std::move(adopted)))
    slots_.Release(run.page, /*spent=*/true);
}

bool WindowPages::Extend(const TreePlace& token, BlockTable& own) {
  if (token.tokens == 1) {
    const std::optional<int32_t> found = slots_.Find({token.page, 0});
    const int32_t page = found ? *found : slots_.Take();
    if (found) {
      slots_.Hold(page);
    } else {
      slots_.Place(page, {token.page, 0});
      filled_.resize(slots_.size());
      filled_[page] = 0;
    }
    own.push_back({page, 0});
  }
  PageRun& last = own.back();
  if (++last.tokens <= filled_[last.page]) return false;
  filled_[last.page] = last.tokens;
  return true;
}

void WindowPages::Slide(BlockTable& own) {
  auto kept = own.end();
  for (int64_t tokens = 0; kept != own.begin() && tokens < history_;) tokens += (--kept)->tokens;
  for (auto run = own.begin(); run != kept; ++run) slots_.Release(run->page, /*spent=*/true);
  own.erase(own.begin(), kept);
}

void WindowPages::Release(BlockTable& own) {
  for (const PageRun& run : std::exchange(own, {})) slots_.Release(run.page, /*spent=*/false);
}

}  // namespace rankherd
