// Decides which sequences are decoded together, and which pages of the KV cache each one holds.
//
// Sequences join the batch in order, whenever there is room, and leave it as they finish. A prompt
// has pages of its own, which all of its sequences read. When pages run out, the sequence that
// joined last gives up its own and waits; its tokens are computed again when it is back. Nothing
// depends on time, so ranks that are told the same decide the same.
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
    // Of the longest response.
    int64_t ResponsePages() const;

    // It takes fewer if that is enough, and more if the longest sequence alone needs them.
    int64_t pages;
    int64_t page_tokens;
    int64_t rows;
    // Of one prefill, unless a single sequence is longer.
    int64_t prefill_tokens;
    int64_t new_tokens;
  };

  struct CacheSize {
    int64_t pages;
    // Whether a sequence may have to give way.
    bool tight;
  };

  // For `sequences` that have prompts of these lengths among them.
  static CacheSize SizeCache(std::vector<int64_t> prompt_lengths, int64_t sequences,
                             const Limits& limits);

  // Tokens whose keys and values are in the cache. All pages but the last are full.
  struct Held {
    std::vector<int32_t> pages;
    int64_t tokens = 0;
  };

  // What must be computed and stored before the next step.
  struct Prefill {
    std::vector<int> prompts;
    // Sequences that are back: all but the latest of their tokens. Their prompts are listed too.
    std::vector<int> resumed;
    // Each needs its first token, from the end of its prompt, whether it has joined or not.
    std::vector<int> unstarted;
  };

  // `prompt_of` has each sequence's index into `prompt_lengths`.
  DecodeScheduler(std::span<const int64_t> prompt_lengths, std::span<const int> prompt_of,
                  Limits limits);

  int64_t pages() const { return pages_; }
  bool done() const { return unfinished_ == 0; }
  int64_t preemptions() const { return preemptions_; }

  // Lets sequences join. Call it until it has no prompts.
  Prefill Admit();

  // The sequences of the next step, each of which now holds a place for its latest token.
  std::vector<int> Advance();

  void CountToken(int sequence, bool is_last);

  const Held& OfPrompt(int prompt) const { return prompts_[prompt].held; }
  const Held& OfResponse(int sequence) const { return sequences_[sequence].held; }

 private:
  struct Prompt {
    int64_t length;
    std::vector<int> sequences = {};
    int unfinished = 0;
    int running = 0;
    Held held = {};
  };

  struct Sequence {
    int prompt;
    int64_t drawn = 0;
    bool finished = false;
    bool running = false;
    Held held = {};
  };

  bool MayGrow(int sequence) const;
  void Hold(Held& held, int64_t tokens, int64_t room);
  void Release(Held& held);
  // Frees a prompt other than `spared` that no running sequence reads, if there is one.
  bool EvictIdlePrompt(int spared);
  void Join(int sequence, Prefill& prefill);
  void Leave(int sequence);

  const Limits limits_;
  std::vector<Prompt> prompts_;
  std::vector<Sequence> sequences_;
  int64_t pages_;
  // The pages that were used last are used again first, so that the rest is never touched.
  std::vector<int32_t> free_;
  // In the order of their joining.
  std::vector<int> running_;
  std::deque<int> waiting_;
  int64_t unfinished_;
  int64_t preemptions_ = 0;
};

}  // namespace rankherd
