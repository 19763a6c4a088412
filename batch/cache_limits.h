// This file describes the size of a generation engine's cache, and how much of it requests need.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/math.h"

namespace rankherd {

// A CacheSize counts the pages of layers with full attention, the pages of layers with a sliding
// window, and the states of recurrent layers.
struct CacheSize {
  CacheSize operator+(const CacheSize& other) const {
    return {pages + other.pages, window_pages + other.window_pages, states + other.states};
  }
  CacheSize operator*(int64_t times) const {
    return {pages * times, window_pages * times, states * times};
  }

  int64_t pages = 0;
  int64_t window_pages = 0;
  int64_t states = 0;
};

struct CacheLimits {
  int64_t PagesFor(int64_t tokens) const { return DivideUp(tokens, page_tokens); }
  // Returns the window pages with which one sequence can go on for ever. Its window may begin and
  // end inside a page, and it takes a new page before it gives up an old one.
  int64_t PagesToSlide() const { return PagesFor(window) + 2; }
  // Returns the most tokens that one sequence can have.
  int64_t LongestSequence() const {
    const bool slides = window == 0 || window_pages >= PagesToSlide();
    return (slides ? pages : std::min(pages, window_pages)) * page_tokens;
  }

  // Returns the most that a prompt, or one response, keeps in the cache. A response's last token is
  // never fed back into the model, so it needs no room.
  CacheSize SizeOfPrompt(int64_t tokens) const {
    return {PagesFor(tokens), window > 0 ? std::min(PagesFor(tokens), PagesToSlide()) : 0,
            states > 0 ? 1 : 0};
  }
  CacheSize SizeOfResponse(int64_t new_tokens) const { return SizeOfPrompt(new_tokens - 1); }
  CacheSize Within(const CacheSize& size) const {
    return {std::min(size.pages, pages), std::min(size.window_pages, window_pages),
            std::min(size.states, states)};
  }

  // The capacity of the layers with full attention.
  int64_t pages;
  int64_t page_tokens;
  // The maximum number of sequences that run together. It is at most `states`, if there are any.
  int64_t rows;
  // The maximum number of tokens that a pass prefills.
  int64_t prefill_tokens;
  // The maximum number of cached tokens that the prefill of a pass reads. Only a single sequence
  // may exceed it.
  int64_t context_tokens;
  // The sliding window and the capacity of its layers. Both are 0 if the model has none.
  int64_t window = 0;
  int64_t window_pages = 0;
  // The capacity of the recurrent layers, or 0 if the model has none.
  int64_t states = 0;
};

}  // namespace rankherd
