#include "batch/decode_scheduler.h"

#include <map>
#include <set>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

using Keys = std::vector<CacheKey>;

// Follows a schedule as the engine does. In place of a token's keys and values, its cache stores
// the token's whole context, so a sequence that reads a wrong or overwritten slot is found out.
class Rehearsal {
 public:
  explicit Rehearsal(const CacheLimits& limits) : scheduler(limits) {}

  // The sequence will sample the tokens of `response`, and stop `spare` tokens before its limit.
  void Add(const Keys& prompt, const Keys& response, int spare = 0) {
    scheduler.Add(next_id_, std::make_shared<const Keys>(prompt),
                  std::ssize(prompt) + std::ssize(response) - 1 + spare);
    Keys all = prompt;
    all.insert(all.end(), response.begin(), response.end());
    sequences_[next_id_++] = {all, std::ssize(prompt)};
  }

  void Abort(Dice& dice) {
    const auto chosen = std::next(sequences_.begin(), dice.Roll(0, static_cast<int>(size()) - 1));
    scheduler.Remove(chosen->first);
    sequences_.erase(chosen);
  }

  void UpdateWeights() {
    scheduler.Invalidate();
    cache_.clear();
    window_cache_.clear();
    states_.clear();
  }

  // Runs a pass, and then up to `most_ahead` more that are each planned before the tokens of the
  // one before are known.
  void RunPass(int most_ahead = 0) {
    std::optional pass = scheduler.Schedule();
    ASSERT_FALSE(pass->spans.empty());
    Compute(*pass);
    for (; pass; --most_ahead) {
      ExpectSoundTables();
      Draw(*pass);
      const std::vector<int64_t>& drawn = draws.back();
      pass = most_ahead > 0 ? scheduler.ScheduleAhead() : std::nullopt;
      if (pass) {
        ++passes_ahead;
        Compute(*pass);
      }
      for (const int64_t id : drawn) {
        Script& script = sequences_.at(id);
        scheduler.Extend(id, script.keys[script.known++]);
      }
      for (const int64_t id : drawn) {
        if (sequences_.at(id).known < std::ssize(sequences_.at(id).keys)) continue;
        scheduler.Remove(id);
        sequences_.erase(id);
      }
    }
  }

  void Finish() {
    for (int pass = 0; size() > 0 && !testing::Test::HasFailure(); ++pass) {
      ASSERT_LT(pass, 100000);
      RunPass();
    }
    EXPECT_EQ(scheduler.available().pages, scheduler.limits().pages);
    EXPECT_EQ(scheduler.available().window_pages, scheduler.limits().window_pages);
    EXPECT_EQ(scheduler.available().states, scheduler.limits().states);
  }

  size_t size() const { return sequences_.size(); }

  DecodeScheduler scheduler;
  // For each pass, the sequences that drew a token.
  std::vector<std::vector<int64_t>> draws;
  // How often each context was computed.
  std::map<Keys, int> computed;
  int passes_ahead = 0;

 private:
  struct Script {
    Keys keys;
    // The number of keys in the prompt, or sampled so far.
    int64_t known;
  };

  Keys Context(int64_t id, int64_t length) const {
    const Keys& keys = sequences_.at(id).keys;
    return {keys.begin(), keys.begin() + length};
  }

  std::vector<int64_t> SlotsOf(int64_t id) const { return SlotsIn(scheduler.TableOf(id)); }
  std::vector<int64_t> SlotsIn(const BlockTable& table) const {
    std::vector<int64_t> slots;
    for (const auto [page, tokens] : table) {
      for (int i = 0; i < tokens; ++i) slots.push_back(page * scheduler.limits().page_tokens + i);
    }
    return slots;
  }

  // As in a layer, all spans store their tokens before any of them reads.
  void Compute(const DecodeScheduler::Pass& pass) {
    for (const auto& [from, to] : pass.forks) states_[to] = from ? states_.at(*from) : Keys();
    std::set<int64_t> written;
    std::set<int32_t> updated;
    for (const DecodeScheduler::Span& span : pass.spans) {
      Store(span);
      if (scheduler.limits().window > 0) StoreInWindow(span, written);
      if (scheduler.limits().states == 0) continue;
      ASSERT_LT(span.state, scheduler.size().states);
      ASSERT_TRUE(updated.insert(span.state).second);
      ASSERT_EQ(
          std::exchange(states_.at(span.state), Context(span.sequence, span.first + span.count)),
          Context(span.sequence, span.first));
    }
    for (const DecodeScheduler::Span& span : pass.spans) {
      if (scheduler.limits().window > 0) ReadWindow(span);
    }
  }

  void Store(const DecodeScheduler::Span& span) {
    const std::vector<int64_t> slots = SlotsOf(span.sequence);
    ASSERT_EQ(std::ssize(slots), span.first + span.count);
    for (int64_t token = span.first; token < std::ssize(slots); ++token) {
      const Keys context = Context(span.sequence, token + 1);
      ++computed[context];
      if (token >= span.first + span.reused) cache_[slots[token]] = context;
    }
  }

  void StoreInWindow(const DecodeScheduler::Span& span, std::set<int64_t>& written) {
    const std::vector<int64_t> slots = SlotsIn(scheduler.WindowOf(span.sequence));
    for (int64_t offset = 0; offset < span.count; ++offset) {
      if (std::ranges::count(span.reused_in_window, offset) > 0) continue;
      const int64_t slot = slots.at(slots.size() - span.count + offset);
      ASSERT_LT(slot, scheduler.size().window_pages * scheduler.limits().page_tokens);
      ASSERT_TRUE(written.insert(slot).second);
      window_cache_[slot] = Context(span.sequence, span.first + offset + 1);
    }
  }

  void ReadWindow(const DecodeScheduler::Span& span) {
    const std::vector<int64_t> slots = SlotsIn(scheduler.WindowOf(span.sequence));
    ASSERT_GE(std::ssize(slots), std::min(span.first, scheduler.limits().window - 1) + span.count);
    int64_t length = span.first + span.count - std::ssize(slots);
    for (const int64_t slot : slots)
      ASSERT_EQ(window_cache_[slot], Context(span.sequence, ++length));
  }

  void Draw(const DecodeScheduler::Pass& pass) {
    std::vector<int64_t>& drawn = draws.emplace_back();
    ASSERT_LE(std::ssize(pass.draws), scheduler.limits().rows);
    for (const auto& [id, output] : pass.draws) {
      // A sequence may have stopped after this pass was planned.
      if (!sequences_.contains(id)) continue;
      const auto [index, offset] = pass.outputs.at(output);
      const DecodeScheduler::Span& span = pass.spans.at(index);
      const Script& script = sequences_.at(id);
      ASSERT_LT(offset, span.count);
      ASSERT_EQ(Context(span.sequence, span.first + offset + 1), Context(id, script.known));
      ASSERT_EQ(std::ssize(SlotsOf(id)), script.known);
      drawn.push_back(id);
    }
  }

  // Each table holds its own sequence's tokens, and the pool counts exactly the other pages as
  // available.
  void ExpectSoundTables() {
    std::set<int32_t> held;
    for (const auto& [id, script] : sequences_) {
      for (const auto [page, tokens] : scheduler.TableOf(id)) {
        ASSERT_LT(page, scheduler.size().pages);
        ASSERT_LE(tokens, scheduler.limits().page_tokens);
        held.insert(page);
      }
      int64_t length = 0;
      for (const int64_t slot : SlotsOf(id)) ASSERT_EQ(cache_[slot], Context(id, ++length));
    }
    ASSERT_LE(scheduler.size().pages, scheduler.limits().pages);
    ASSERT_EQ(scheduler.available().pages, scheduler.limits().pages - std::ssize(held));
  }

  std::map<int64_t, Script> sequences_;
  int64_t next_id_ = 0;
  std::map<int64_t, Keys> cache_;
  std::map<int64_t, Keys> window_cache_;
  // A recurrent state is the context that it sums up.
  std::map<int32_t, Keys> states_;
};

CacheLimits LimitsOf(int64_t pages, int64_t page_tokens, int64_t rows) {
  return {pages, page_tokens, rows, /*prefill_tokens=*/8, /*context_tokens=*/999};
}

// With so few kinds of token, sequences share prefixes of all lengths by chance.
Keys RandomKeys(Dice& dice, int longest) {
  Keys keys(dice.Roll(1, longest));
  for (CacheKey& key : keys) key = dice.Roll(0, 5) / 4;
  return keys;
}

TEST(DecodeScheduler, AWaitingSequenceTakesThePlaceOfOneThatEnds) {
  Rehearsal run(LimitsOf(99, 4, 2));
  for (const Keys& response : {Keys(4, 1), Keys(2, 2), Keys(2, 3)}) run.Add(Keys(5), response);
  run.Finish();
  EXPECT_THAT(run.draws, ElementsAre(ElementsAre(0, 1), ElementsAre(0, 1), ElementsAre(0, 2),
                                     ElementsAre(0, 2)));
}

TEST(DecodeScheduler, ALongPromptIsPrefilledInChunksWhileOthersDecode) {
  Rehearsal run(LimitsOf(99, 4, 8));
  run.Add({1}, Keys(4));
  run.Add(Keys(20, 2), Keys(1));
  run.Finish();
  EXPECT_THAT(run.draws,
              ElementsAre(ElementsAre(0), ElementsAre(0), ElementsAre(0, 1), ElementsAre(0)));
}

TEST(DecodeScheduler, APromptsPagesCountOnceForAllOfItsSequences) {
  Rehearsal run(LimitsOf(99, 4, 8));
  for (CacheKey key = 1; key <= 3; ++key) run.Add(Keys(40), Keys(9, key));
  run.Finish();
  EXPECT_EQ(run.scheduler.size().pages, 10 + 3 * 2);
}

TEST(DecodeScheduler, TheSequenceThatJoinedLastGivesWayAndComesBack) {
  Rehearsal run(LimitsOf(5, 1, 8));
  for (CacheKey key = 1; key <= 2; ++key) run.Add({0}, Keys(5, key));
  run.Finish();
  EXPECT_THAT(run.draws,
              ElementsAre(ElementsAre(0, 1), ElementsAre(0, 1), ElementsAre(0, 1), ElementsAre(0),
                          ElementsAre(0), ElementsAre(1), ElementsAre(1)));
  EXPECT_EQ(run.scheduler.preemptions(), 1);
}

TEST(DecodeScheduler, TokensThatWerePlannedAheadAreInThePrefixCache) {
  Rehearsal run(LimitsOf(99, 2, 8));
  run.scheduler.Reserve({99});
  run.Add({1}, {2, 3, 4, 5, 6, 7});
  run.RunPass(/*most_ahead=*/9);
  EXPECT_EQ(run.passes_ahead, 5);
  run.Add({1, 2, 3, 4, 5, 6, 7}, {8});
  run.Finish();
  EXPECT_THAT(run.computed, testing::Each(testing::Pair(testing::_, 1)));
}

// The cache has no logits, so a context is computed again only for a sequence that draws from it.
TEST(DecodeScheduler, WithEnoughPagesAPrefixIsComputedOnce) {
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Rehearsal run(LimitsOf(9999, dice.Roll(1, 5), dice.Roll(1, 9)));
    run.scheduler.Reserve({9999});
    for (CacheKey last = 2; last < 14; ++last) {
      Keys prompt = RandomKeys(dice, 20);
      prompt.push_back(last);
      run.Add(prompt, RandomKeys(dice, 6));
      if (dice.Roll(0, 2) == 0) run.RunPass();
    }
    run.Finish();
    EXPECT_THAT(run.computed, testing::Each(testing::Pair(testing::_, 1)));
  }
}

TEST(DecodeScheduler, PagesThatHaveLeftTheWindowAreUsedAgain) {
  CacheLimits limits = LimitsOf(99, 4, 8);
  limits.window = 6;
  limits.window_pages = 99;
  Rehearsal run(limits);
  for (CacheKey key = 1; key <= 2; ++key) run.Add({0}, Keys(100, key));
  run.Finish();
  EXPECT_LE(run.scheduler.size().window_pages, 2 * limits.PagesToSlide());
  EXPECT_THAT(run.computed, testing::Each(testing::Pair(testing::_, 1)));
}

CacheLimits LimitsWithStates(int64_t pages) {
  CacheLimits limits = LimitsOf(pages, 2, 8);
  limits.prefill_tokens = 99;
  limits.states = 16;
  return limits;
}

// The first sequence leaves no state where the others will leave it, and so the second has to.
TEST(DecodeScheduler, ASystemPromptGoesThroughTheRecurrenceOnlyTwice) {
  Rehearsal run(LimitsWithStates(99));
  run.scheduler.Reserve({99, 0, 16});
  for (CacheKey key = 1; key <= 5; ++key) run.Add({7, 7, 7, 7, key, key, key}, Keys(2));
  run.Finish();
  for (const auto& [context, count] : run.computed) EXPECT_EQ(count, context.size() <= 4 ? 2 : 1);
}

TEST(DecodeScheduler, APreemptedSequenceGoesOnFromItsRecurrentState) {
  Rehearsal run(LimitsWithStates(7));
  run.scheduler.Reserve({7, 0, 16});
  // The second sequence needs a page when none is left, just before the first one ends.
  run.Add({1}, Keys(8, 1));
  run.Add({2}, Keys(9, 2));
  run.Finish();
  EXPECT_GT(run.scheduler.preemptions(), 0);
  EXPECT_THAT(run.computed, testing::Each(testing::Pair(testing::_, 1)));
}

TEST(DecodeScheduler, NoPageIsLeakedOrOverwrittenWhateverJoinsLeavesOrIsUpdated) {
  int64_t preemptions = 0;
  int passes_ahead = 0;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    CacheLimits limits = {0, dice.Roll(1, 5), dice.Roll(1, 9), dice.Roll(1, 20), dice.Roll(1, 60)};
    limits.pages = limits.PagesFor(12 + 12 - 1) + dice.Roll(0, 8);
    // The seeds take turns at a window, recurrent states, both and neither.
    if (seed % 2 == 1) {
      limits.window = dice.Roll(1, 14);
      limits.window_pages =
          std::min(limits.PagesToSlide(), limits.PagesFor(12 + 12 - 1)) + dice.Roll(0, 8);
    }
    if (seed % 4 >= 2) limits.states = limits.rows + dice.Roll(0, 3);
    Rehearsal run(limits);
    for (int event = 0; event < 40 && !HasFailure(); ++event) {
      const int roll = dice.Roll(0, 19);
      if (roll < 4 || run.size() == 0) {
        const Keys prompt = RandomKeys(dice, 12);
        for (int left = dice.Roll(1, 3); left > 0; --left)
          run.Add(prompt, RandomKeys(dice, 11), dice.Roll(0, 1));
      } else if (roll == 4) {
        run.Abort(dice);
      } else if (roll == 5) {
        run.UpdateWeights();
      } else if (roll == 6) {
        run.scheduler.Reserve({dice.Roll(0, 40), dice.Roll(0, 20), dice.Roll(0, 9)});
      } else {
        run.RunPass(/*most_ahead=*/dice.Roll(0, 3));
      }
    }
    run.Finish();
    preemptions += run.scheduler.preemptions();
    passes_ahead += run.passes_ahead;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(passes_ahead, 500);
}

}  // namespace
}  // namespace rankherd
