// DecodeScheduler does continuous batching: for each forward pass of the generation engine, it
// decides which tokens of which sequences are computed, and where in the KV cache they go.
//
// Sequences run in the order of their arrival. A pass mixes decoding with chunked prefill, and
// computes no token that is in the cache or that another sequence computes in the same pass. When
// pages run out, the newest running sequence is preempted, and later recomputes whatever the cache
// has lost. No decision depends on time, so ranks that get the same inputs make the same decisions.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "batch/page_pool.h"

namespace rankherd {

class DecodeScheduler {
 public:
  struct Limits {
    int64_t PagesFor(int64_t tokens) const;
    // Returns the most pages that `samples` responses to one prompt need at a time.
    int64_t PagesForGroup(int64_t prompt_tokens, int64_t samples, int64_t new_tokens) const;

    // The capacity of the KV cache.
    int64_t pages;
    int64_t page_tokens;
    // The maximum number of sequences that run together.
    int64_t rows;
    // The maximum number of tokens that a pass prefills.
    int64_t prefill_tokens;
    // The maximum number of cached tokens that the prefill of a pass reads. Only a single sequence
    // may exceed it.
    int64_t context_tokens;
  };

  // A Span is `count` consecutive tokens of a sequence, starting at index `first`. They are the
  // last tokens in the sequence's block table.
  struct Span {
    int64_t sequence;
    int64_t first;
    int64_t count;
  };

  // An Output is a token whose logits are needed, as an index into the spans and an offset.
  struct Output {
    size_t span;
    int64_t offset;
  };

  // A Draw says from which output a sequence samples its next token.
  struct Draw {
    int64_t sequence;
    int64_t output;
  };

  struct Pass {
    std::vector<Span> spans;
    std::vector<Output> outputs;
    std::vector<Draw> draws;
  };

  explicit DecodeScheduler(const Limits& limits)
      : limits_(limits), pool_(limits.pages, limits.page_tokens) {}

  // Queues a sequence, whose `id` must be greater than all earlier ones. It will have at most
  // `max_length` tokens in the cache, and those must fit into the cache's capacity.
  void Add(int64_t id, std::shared_ptr<const std::vector<CacheKey>> prompt, int64_t max_length);
  // Plans the next pass. Unless there is no sequence, the pass has a span. The caller must compute
  // it, and then call Extend() or Remove() for each of its draws.
  Pass Schedule();
  // Plans the pass after the latest one before that one's tokens are known, so that the device need
  // not wait for the host. It decodes the tokens of the latest pass's draws. If that would
  // cost sharing or an admission, or need a preemption, it returns nothing and changes nothing.
  std::optional<Pass> ScheduleAhead();
  // Gives a sequence the token of its oldest unanswered draw. After ScheduleAhead(), call this even
  // for a sequence that has ended, before Remove().
  void Extend(int64_t id, CacheKey sampled);
  void Remove(int64_t id);

  // Empties the cache, as a change of the weights requires. All sequences will be computed again.
  void Invalidate();
  // See PagePool::Reserve().
  void Reserve(int64_t pages) { pool_.Reserve(pages); }

  const Limits& limits() const { return limits_; }
  const PagePool& pool() const { return pool_; }
  const BlockTable& TableOf(int64_t id) const { return sequences_.at(id).table; }
  // Returns the number of the sequence's prompt tokens that it did not have to compute.
  int64_t CachedPromptTokens(int64_t id) const;
  int64_t waiting() const;
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Entry {
    int64_t length() const { return std::ssize(*prompt) + std::ssize(response); }
    CacheKey NextKey() const;

    std::shared_ptr<const std::vector<CacheKey>> prompt;
    int64_t max_length;
    std::vector<CacheKey> response = {};
    bool running = false;
    BlockTable table = {};
    // The number of tokens in `table`.
    int64_t cached = 0;
    int64_t computed_prompt_tokens = 0;
    // Whether the response's last key only stands in for a token that is not known yet.
    bool is_ahead = false;
  };
  using Entries = std::map<int64_t, Entry>;
  enum class Progress : uint8_t { kMade, kOverBudget, kNoPage };
  struct Plan;

  // Plans the running sequences. Returns false if one of them had to be preempted.
  bool AdvanceRunning(Plan& plan);
  void Admit(Plan& plan);
  Progress Advance(int64_t id, Entry& entry, Plan& plan);
  void FollowCache(Entry& entry);
  bool MayNeedPage(const Entry& entry) const;
  void Suspend(Entry& entry);
  Entries::iterator FirstWaiting();

  const Limits limits_;
  PagePool pool_;
  // The running sequences always precede the waiting ones.
  Entries sequences_;
  int64_t preemptions_ = 0;
  // Whether the latest pass decodes one token of its own for each running sequence, and for nothing
  // else.
  bool only_decodes_ = false;
  // Whether a sequence has come or gone since Schedule() last tried to admit the waiting ones.
  bool may_admit_ = false;
  CacheKey stand_ins_ = 0;
};

}  // namespace rankherd
