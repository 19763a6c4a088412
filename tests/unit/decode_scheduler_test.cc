#include "batch/decode_scheduler.h"

#include <map>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

// Follows a schedule as the generator does, with a cache that holds only whose token is where.
class Rehearsal {
 public:
  Rehearsal(const std::vector<int64_t>& prompts, std::vector<int> prompt_of,
            std::vector<int64_t> lengths, DecodeScheduler::Limits limits)
      : schedule(prompts, prompt_of, limits),
        limits_(limits),
        prompts_(prompts),
        prompt_of_(std::move(prompt_of)),
        lengths_(std::move(lengths)),
        drawn_(lengths_.size()) {
    while (!schedule.done()) {
      const DecodeScheduler::Prefill prefill = schedule.Admit();
      prefill.prompts.empty() ? Decode() : Prefill(prefill);
      if (testing::Test::HasFailure()) return;
    }
    EXPECT_EQ(drawn_, lengths_);
  }

  DecodeScheduler schedule;
  std::vector<int> prefilled;
  std::vector<std::vector<int>> steps;

 private:
  // Sequences count from 0, and prompts down from -1.
  using Token = std::pair<int, int64_t>;

  Token& Slot(const DecodeScheduler::CachedTokens& held, int64_t token) {
    const int32_t page = held.pages.at(token / limits_.page_tokens);
    EXPECT_LT(page, schedule.pages());
    return cache_[page * limits_.page_tokens + token % limits_.page_tokens];
  }

  void Store(int owner, const DecodeScheduler::CachedTokens& held, int64_t first) {
    for (int64_t token = first; token < held.tokens; ++token) Slot(held, token) = {owner, token};
  }

  void ExpectWhole(int owner, const DecodeScheduler::CachedTokens& held, int64_t tokens) {
    ASSERT_EQ(held.tokens, tokens);
    for (int64_t token = 0; token < tokens; ++token)
      ASSERT_EQ(Slot(held, token), Token(owner, token));
  }

  void Draw(int sequence) {
    schedule.CountToken(sequence, ++drawn_[sequence] == lengths_[sequence]);
  }

  void Prefill(const DecodeScheduler::Prefill& prefill) {
    for (const int prompt : prefill.prompts) {
      Store(-1 - prompt, schedule.OfPrompt(prompt), 0);
      prefilled.push_back(prompt);
    }
    for (const int sequence : prefill.resumed) {
      EXPECT_THAT(prefill.prompts, testing::Contains(prompt_of_[sequence]));
      Store(sequence, schedule.OfResponse(sequence), 0);
    }
    for (const int sequence : prefill.unstarted) {
      EXPECT_THAT(prefill.prompts, testing::Contains(prompt_of_[sequence]));
      EXPECT_EQ(drawn_[sequence], 0);
      Draw(sequence);
    }
  }

  void Decode() {
    const std::vector<int>& rows = steps.emplace_back(schedule.Advance());
    ASSERT_FALSE(rows.empty());
    ASSERT_LE(std::ssize(rows), limits_.rows);
    for (const int row : rows) Store(row, schedule.OfResponse(row), drawn_[row] - 1);
    for (const int row : rows) {
      const int prompt = prompt_of_[row];
      ExpectWhole(-1 - prompt, schedule.OfPrompt(prompt), prompts_[prompt]);
      ExpectWhole(row, schedule.OfResponse(row), drawn_[row]);
    }
    for (const int row : rows) Draw(row);
  }

  const DecodeScheduler::Limits limits_;
  const std::vector<int64_t> prompts_;
  const std::vector<int> prompt_of_;
  const std::vector<int64_t> lengths_;
  std::vector<int64_t> drawn_;
  std::map<int64_t, Token> cache_;
};

TEST(DecodeScheduler, AWaitingSequenceTakesThePlaceOfOneThatEndsWithoutAnotherPrefill) {
  const Rehearsal run(
      {5}, {0, 0, 0}, {4, 2, 3},
      {.pages = 99, .page_tokens = 4, .rows = 2, .prefill_tokens = 99, .new_tokens = 4});
  EXPECT_THAT(run.steps, ElementsAre(ElementsAre(0, 1), ElementsAre(0, 2), ElementsAre(0, 2)));
  EXPECT_THAT(run.prefilled, ElementsAre(0));
}

TEST(DecodeScheduler, APromptsPagesCountOnceForAllOfItsSequences) {
  const Rehearsal run(
      {40}, {0, 0, 0}, {9, 9, 9},
      {.pages = 99, .page_tokens = 4, .rows = 8, .prefill_tokens = 99, .new_tokens = 9});
  EXPECT_EQ(run.schedule.pages(), 10 + 3 * 2);
  EXPECT_THAT(run.steps, testing::Each(testing::SizeIs(3)));
}

TEST(DecodeScheduler, TheSequenceThatJoinedLastGivesWayAndComesBack) {
  const Rehearsal run(
      {1}, {0, 0}, {5, 5},
      {.pages = 5, .page_tokens = 1, .rows = 8, .prefill_tokens = 99, .new_tokens = 5});
  EXPECT_THAT(run.steps, ElementsAre(ElementsAre(0, 1), ElementsAre(0, 1), ElementsAre(0),
                                     ElementsAre(0), ElementsAre(1), ElementsAre(1)));
  EXPECT_EQ(run.schedule.preemptions(), 1);
}

TEST(DecodeScheduler, EverySequenceEndsAndReadsOnlyItsOwnTokensWhateverTheBudget) {
  int64_t preemptions = 0;
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int new_tokens = dice.Roll(1, 24);
    std::vector<int64_t> prompts(dice.Roll(1, 6));
    for (int64_t& length : prompts) length = dice.Roll(1, 20);
    std::vector<int> prompt_of(dice.Roll(0, 16));
    for (int& prompt : prompt_of) prompt = dice.Roll(0, static_cast<int>(prompts.size()) - 1);
    if (seed % 2 == 0) std::ranges::sort(prompt_of);
    std::vector<int64_t> lengths(prompt_of.size());
    for (int64_t& length : lengths) length = std::min(new_tokens, dice.Roll(1, 30));
    const DecodeScheduler::Limits limits = {dice.Roll(0, 50), dice.Roll(1, 5), dice.Roll(1, 9),
                                            dice.Roll(1, 40), new_tokens};
    preemptions += Rehearsal(prompts, prompt_of, lengths, limits).schedule.preemptions();
  }
  EXPECT_GT(preemptions, 100);
}

}  // namespace
}  // namespace rankherd
