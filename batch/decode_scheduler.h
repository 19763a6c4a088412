// DecodeScheduler does continuous batching: for each forward pass of the generation engine, it
// decides which tokens of which sequences are computed, and where in the KV cache they go.
//
// Sequences run in the order of their arrival. A pass mixes decoding with chunked prefill, and
// computes no token that is in the cache or that another sequence computes in the same pass. When
// pages run out, the newest running sequence is preempted, and later recomputes whatever the cache
// has lost. No decision depends on time, so ranks that get the same inputs make the same decisions.
//
// Windowed and recurrent layers keep less than all tokens. In a model that has them, a sequence can
// skip cached tokens only up to a place at which those layers still have what it needs. It computes
// the cached tokens after that place again, but writes nothing that the cache already has.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "batch/cache_limits.h"
#include "batch/page_pool.h"
#include "batch/recurrent_states.h"
#include "batch/window_pages.h"

namespace rankherd {

class DecodeScheduler {
 public:
  // A Span is `count` consecutive tokens of a sequence, starting at index `first`. They are the
  // last tokens in the sequence's block table.
  struct Span {
    int64_t sequence;
    int64_t first;
    int64_t count;
    // The layers with full attention already have the span's first `reused` tokens, and the
    // windowed layers have those at the offsets in `reused_in_window`.
    int64_t reused = 0;
    std::vector<int64_t> reused_in_window = {};
    // The slot of the recurrent state, which the pass updates in place.
    int32_t state = 0;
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
    // These must be carried out in order, before the spans are computed.
    std::vector<Fork> forks;
  };

  explicit DecodeScheduler(const CacheLimits& limits)
      : limits_(limits),
        pool_(limits.pages, limits.page_tokens),
        windows_(limits.window_pages, limits.window),
        states_(limits.states) {}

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
  void Reserve(const CacheSize& size);

  const CacheLimits& limits() const { return limits_; }
  // Returns the size that the cache must have, and how much of its capacity no sequence holds.
  CacheSize size() const;
  CacheSize available() const;
  const BlockTable& TableOf(int64_t id) const { return sequences_.at(id).table; }
  const BlockTable& WindowOf(int64_t id) const { return sequences_.at(id).window; }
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
    BlockTable window = {};
    std::optional<int32_t> state = {};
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
  // Adds a span of up to `count` tokens, of which the tree has the first `matched`. It returns
  // false if there is no page even for one.
  bool AddSpan(int64_t id, Entry& entry, int64_t count, int64_t matched, Plan& plan);
  // Skips as many cached tokens as it can. Returns the number of further tokens that the tree has.
  int64_t FollowCache(Entry& entry, Plan& plan);
  // Returns the length at which the sequence's next span must end.
  int64_t NextStop(const Entry& entry, int64_t matched) const;
  void BeginPass();
  bool has_window() const { return limits_.window > 0; }
  bool has_states() const { return limits_.states > 0; }
  bool MayNeedPage(const Entry& entry) const;
  void Suspend(Entry& entry);
  Entries::iterator FirstWaiting();

  const CacheLimits limits_;
  PagePool pool_;
  WindowPages windows_;
  RecurrentStates states_;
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
