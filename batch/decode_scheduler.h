// DecodeScheduler does continuous batching: it decides which sequences are decoded together, and
// which pages of the paged KV cache each one holds.
//
// Sequences join the batch in order whenever there is room, and leave it as they finish. A prompt
// has its own pages, which all of its sequences share. When pages run out, the sequence that joined
// last is preempted: it frees its pages, and its tokens are recomputed when it rejoins. No decision
// depends on time, so ranks that get the same inputs make the same decisions.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

namespace rankherd {

class DecodeScheduler {
 public:
  struct Limits {
    int64_t PagesFor(int64_t tokens) const;
    // Returns the number of pages that the longest possible response needs.
    int64_t ResponsePages() const;

    // The page budget of the KV cache. The scheduler takes fewer pages if fewer are enough, and
    // more if the longest sequence alone needs them.
    int64_t pages;
    int64_t page_tokens;
    // The maximum number of sequences that are decoded together.
    int64_t rows;
    // The maximum number of tokens in one prefill, which only a single longer sequence may exceed.
    int64_t prefill_tokens;
    int64_t new_tokens;
  };

  struct CacheSize {
    int64_t pages;
    // Whether the cache is small enough that a sequence may be preempted.
    bool tight;
  };

  // Returns the size of the KV cache for `sequences` sequences whose distinct prompts have the
  // lengths `prompt_lengths`.
  static CacheSize SizeCache(std::vector<int64_t> prompt_lengths, int64_t sequences,
                             const Limits& limits);

  // This is the block table of a prompt or a response: its pages of the KV cache, and the number of
  // tokens stored in them. All pages but the last are full.
  struct CachedTokens {
    std::vector<int32_t> pages;
    int64_t tokens = 0;
  };

  // A Prefill lists the keys and values to compute and cache before the next decode step.
  struct Prefill {
    std::vector<int> prompts;
    // The preempted sequences that have rejoined. All their tokens but the latest must be
    // recomputed. Their prompts are listed in `prompts`.
    std::vector<int> resumed;
    // The sequences whose first token must be sampled from the logits at the end of their prompt.
    // This includes sequences of the prompt that have not joined the batch yet.
    std::vector<int> unstarted;
  };

  // `prompt_of` has each sequence's index into `prompt_lengths`.
  DecodeScheduler(std::span<const int64_t> prompt_lengths, std::span<const int> prompt_of,
                  Limits limits);

  int64_t pages() const { return pages_; }
  bool done() const { return unfinished_ == 0; }
  int64_t preemptions() const { return preemptions_; }

  // Admits waiting sequences to the batch, and returns the prefill that they need. Call it
  // repeatedly until the result has no prompts.
  Prefill Admit();

  // Reserves a cache position for the latest token of each running sequence, and preempts sequences
  // if pages run out. Returns the sequences of the next decode step.
  std::vector<int> Advance();

  // Records that `sequence` has sampled a token. After its last token, its pages are freed.
  void CountToken(int sequence, bool is_last);

  const CachedTokens& OfPrompt(int prompt) const { return prompts_[prompt].held; }
  const CachedTokens& OfResponse(int sequence) const { return sequences_[sequence].held; }

 private:
  struct Prompt {
    int64_t length;
    std::vector<int> sequences = {};
    int unfinished = 0;
    int running = 0;
    CachedTokens held = {};
  };

  struct Sequence {
    int prompt;
    int64_t drawn = 0;
    bool finished = false;
    bool running = false;
    CachedTokens held = {};
  };

  bool MayGrow(int sequence) const;
  void Hold(CachedTokens& held, int64_t tokens, int64_t room);
  void Release(CachedTokens& held);
  // Frees the pages of one prompt, other than `spared`, that no running sequence reads. Returns
  // false if there is no such prompt.
  bool EvictIdlePrompt(int spared);
  void Join(int sequence, Prefill& prefill);
  void Leave(int sequence);

  const Limits limits_;
  std::vector<Prompt> prompts_;
  std::vector<Sequence> sequences_;
  int64_t pages_;
  // The free pages. The most recently freed are reused first, so that the memory of pages that are
  // not needed is never touched.
  std::vector<int32_t> free_;
  // The running sequences, in the order in which they joined.
  std::vector<int> running_;
  std::deque<int> waiting_;
  int64_t unfinished_;
  int64_t preemptions_ = 0;
};

}  // namespace rankherd
