#include "batch/page_pool.h"

#include <algorithm>
#include <utility>

namespace rankherd {

void PagePool::Reserve(int64_t pages) { size_ = std::clamp(pages, size_, capacity_); }

int64_t PagePool::available() const { return capacity_ - std::ssize(pages_) + std::ssize(idle_); }

PagePool::Link PagePool::LinkAfter(const BlockTable& table, CacheKey key) {
  return table.empty() ? Link(-1, 0, key) : Link(table.back().page, table.back().tokens, key);
}

bool PagePool::Follow(BlockTable& table, CacheKey key) {
  if (!table.empty()) {
    PageRun& last = table.back();
    const std::vector<CacheKey>& keys = pages_[last.page].keys;
    if (last.tokens < std::ssize(keys) && keys[last.tokens] == key) {
      ++last.tokens;
      return true;
    }
  }
  const auto child = children_.find(LinkAfter(table, key));
  if (child == children_.end()) return false;
  Page& page = pages_[child->second];
  if (page.holders++ == 0) idle_.erase(page.idle);
  table.push_back({child->second, 1});
  return true;
}

int64_t PagePool::SpaceAtEnd(const BlockTable& table) const {
  if (table.empty() || table.back().tokens < std::ssize(pages_[table.back().page].keys)) return 0;
  return page_tokens_ - table.back().tokens;
}

bool PagePool::SharesLastPage(const BlockTable& table) const {
  return !table.empty() && pages_[table.back().page].holders > 1;
}

void PagePool::Append(BlockTable& table, CacheKey key) {
  if (SpaceAtEnd(table) == 0) {
    const int32_t page = TakePage();
    pages_[page] = {.link = LinkAfter(table, key), .serial = next_serial_++, .holders = 1};
    children_[pages_[page].link] = page;
    table.push_back({page, 0});
  }
  pages_[table.back().page].keys.push_back(key);
  ++table.back().tokens;
}

void PagePool::Rekey(const BlockTable& table, CacheKey key) {
  const auto [index, tokens] = table.back();
  Page& page = pages_[index];
  page.keys.back() = key;
  if (tokens > 1) return;
  // If the tree already has a page with this link, no later sequence finds this one.
  const Link link = {std::get<0>(page.link), std::get<1>(page.link), key};
  if (children_.try_emplace(link, index).second) children_.erase(std::exchange(page.link, link));
}

int32_t PagePool::TakePage() {
  if (std::ssize(pages_) < size_ || idle_.empty()) {
    pages_.emplace_back();
    Reserve(std::ssize(pages_));
    return static_cast<int32_t>(pages_.size()) - 1;
  }
  const int32_t page = idle_.front();
  idle_.pop_front();
  children_.erase(pages_[page].link);
  return page;
}

void PagePool::DropLastPage(BlockTable& table) {
  Page& page = pages_[table.back().page];
  if (--page.holders == 0) page.idle = idle_.insert(idle_.end(), table.back().page);
  table.pop_back();
}

void PagePool::Truncate(BlockTable& table, int64_t tokens) {
  for (; tokens > 0; --tokens) {
    if (--table.back().tokens == 0) DropLastPage(table);
  }
}

void PagePool::Release(BlockTable& table) {
  while (!table.empty()) DropLastPage(table);
}

void PagePool::Clear() {
  size_ = 0;
  pages_.clear();
  children_.clear();
  idle_.clear();
}

}  // namespace rankherd
