// PagePool assigns the pages of the paged KV cache, and is also the prefix cache.
//
// The pages form a radix tree. A page holds consecutive tokens, and continues some number of the
// tokens of its parent page. A sequence is a path from the root, and may leave a page in the
// middle. So sequences share exactly the tokens that they have in common, and nothing is ever
// copied. A page that no sequence holds stays in the tree until its space is needed.
#pragma once

#include <cstdint>
#include <list>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace rankherd {

// A CacheKey identifies the input at one position: a token id, or one token of a certain image.
using CacheKey = uint64_t;

// A PageRun is the first `tokens` tokens of a page.
struct PageRun {
  int32_t page;
  int32_t tokens;
};

// A BlockTable lists where a sequence's keys and values are, in order. It holds its pages until it
// is released.
using BlockTable = std::vector<PageRun>;

// A TreePlace is the place after the first `tokens` tokens of a page. Here `page` is a number that
// no other page ever gets, so a place never comes to mean other tokens.
struct TreePlace {
  bool operator==(const TreePlace&) const = default;
  template <class Hash>
  friend Hash AbslHashValue(Hash hash, const TreePlace& place) {
    return Hash::combine(std::move(hash), place.page, place.tokens);
  }

  int64_t page;
  int32_t tokens;
};

class PagePool {
 public:
  PagePool(int64_t capacity, int64_t page_tokens)
      : capacity_(capacity), page_tokens_(page_tokens) {}

  // Lets the pool use `pages` pages, or its capacity if that is less, before it evicts any. Beyond
  // that size, it grows only when every page is held.
  void Reserve(int64_t pages);
  // Returns the number of pages that the KV cache must have. Only Clear() lowers it.
  int64_t size() const { return size_; }
  // Returns the number of pages, out of the capacity, that no table holds.
  int64_t available() const;

  TreePlace PlaceOf(const PageRun& run) const { return {pages_[run.page].serial, run.tokens}; }

  // If the table's tokens followed by `key` are in the cache, extends the table and returns true.
  bool Follow(BlockTable& table, CacheKey key);
  // Returns how many tokens fit behind the table's last token without a new page.
  int64_t SpaceAtEnd(const BlockTable& table) const;
  bool SharesLastPage(const BlockTable& table) const;
  // Adds a token for which Follow() has failed. There must be space at the end, or an available
  // page. Other tables can follow the token at once, so the caller must compute it in the next
  // pass.
  void Append(BlockTable& table, CacheKey key);

  // Replaces the key of the table's last token, which Append() added with a stand-in key.
  void Rekey(const BlockTable& table, CacheKey key);

  // Removes the table's last `tokens` tokens, which stay in the cache.
  void Truncate(BlockTable& table, int64_t tokens);
  // Empties the table. Its pages stay in the cache.
  void Release(BlockTable& table);
  // Forgets all cached tokens. No table may hold a page.
  void Clear();

 private:
  // A Link is a page's place in the tree: its parent (or -1), the number of the parent's tokens
  // that precede it, and its own first key.
  using Link = std::tuple<int32_t, int32_t, CacheKey>;

  struct Page {
    Link link;
    int64_t serial = 0;
    std::vector<CacheKey> keys = {};
    int holders = 0;
    // The page's entry in `idle_`, which is valid while it has no holders.
    std::list<int32_t>::iterator idle = {};
  };

  static Link LinkAfter(const BlockTable& table, CacheKey key);
  int32_t TakePage();
  void DropLastPage(BlockTable& table);

  const int64_t capacity_;
  const int64_t page_tokens_;
  int64_t size_ = 0;
  int64_t next_serial_ = 0;
  std::vector<Page> pages_;
  absl::flat_hash_map<Link, int32_t> children_;
  // The pages without holders, least recently used first. Whoever holds a page also holds its
  // parent and releases the parent later, so the first of these is always a leaf.
  std::list<int32_t> idle_;
};

}  // namespace rankherd
