#include "batch/batch_plan.h"

#include <numeric>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

using Tokens = std::vector<int32_t>;

// Every token is unique, so a context says exactly where it came from. About half of the sequences
// have a mask.
std::vector<Sequence> RandomSequences(Dice& dice, int count) {
  int32_t next_token = 1;
  const auto fresh = [&] {
    Tokens tokens(dice.Roll(1, 9));
    for (int32_t& token : tokens) token = next_token++;
    return tokens;
  };
  std::vector<Sequence> sequences;
  SharedPrefix prefix;
  for (int i = 0; i < count; ++i) {
    if (i == 0 || dice.Roll(0, 2) == 0) prefix = std::make_shared<const Prefix>(Prefix{fresh()});
    Sequence& sequence = sequences.emplace_back(prefix, fresh());
    const bool has_mask = dice.Roll(0, 1) == 1;
    for (const int32_t token : sequence.tokens) {
      sequence.weights.push_back(static_cast<float>(token));
      sequence.advantages.push_back(static_cast<float>(-token));
      if (has_mask) sequence.mask.push_back(dice.Roll(0, 1) == 1);
    }
  }
  return sequences;
}

std::vector<Sequence> Repeated(int count, const Tokens& prefix, const Tokens& tokens) {
  return std::vector(count, Sequence{std::make_shared<const Prefix>(Prefix{prefix}), tokens});
}

// What the model sees for a target, by the format's own rule, followed by the target's token.
Tokens ContextOf(const wire::MicroBatch& batch, int target) {
  std::vector<int> starts(batch.segment_lengths_size());
  std::exclusive_scan(batch.segment_lengths().begin(), batch.segment_lengths().end(),
                      starts.begin(), 0);
  const int position = batch.target_positions(target);
  const int segment =
      static_cast<int>(std::ranges::upper_bound(starts, position) - starts.begin()) - 1;
  Tokens context;
  const auto append = [&](int first, int end) {
    for (int i = first; i < end; ++i) {
      EXPECT_EQ(batch.positions(i), context.size());
      context.push_back(batch.tokens(i));
    }
  };
  if (const int parent = batch.segment_parents(segment); parent >= 0) {
    append(starts[parent], starts[parent] + batch.segment_lengths(parent));
  }
  append(starts[segment], position + 1);
  context.push_back(batch.target_tokens(target));
  return context;
}

TEST(BatchPlan, EveryUnmaskedTokenIsATargetOnceWithItsTrueContextWeightAndAdvantage) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const std::vector<Sequence> sequences = RandomSequences(dice, 1 + seed % 17);
    const int budget = dice.Roll(1, 60);
    const std::vector<RankPlan> plans = PlanBatches(sequences, dice.Roll(1, 4), budget);

    std::vector<Tokens> expected;
    for (const Sequence& sequence : sequences) {
      Tokens context = sequence.prefix->tokens;
      for (size_t i = 0; i < sequence.tokens.size(); ++i) {
        context.push_back(sequence.tokens[i]);
        if (sequence.IsTarget(i)) expected.push_back(context);
      }
    }
    std::vector<Tokens> planned;
    for (const RankPlan& plan : plans) {
      EXPECT_EQ(plan.micro_batches.size(), plans.front().micro_batches.size());
      for (const wire::MicroBatch& batch : plan.micro_batches) {
        ASSERT_OK(CheckMicroBatch(batch, sequences.back().tokens.back() + 1));
        EXPECT_TRUE(batch.tokens_size() <= budget || batch.segment_lengths_size() <= 2);
        for (int target = 0; target < batch.target_tokens_size(); ++target) {
          if (batch.target_weights(target) == 0) continue;
          planned.push_back(ContextOf(batch, target));
          EXPECT_EQ(batch.target_weights(target), batch.target_tokens(target));
          EXPECT_EQ(batch.advantages(target), -batch.target_tokens(target));
        }
      }
    }
    EXPECT_EQ(planned, expected);
  }
}

TEST(BatchPlan, ValuesOfTargetsReturnToTheirSequences) {
  Dice dice(1);
  const std::vector<Sequence> sequences = RandomSequences(dice, 11);
  std::vector<std::vector<float>> by_sequence;
  by_sequence.reserve(sequences.size());
  for (const Sequence& sequence : sequences) by_sequence.emplace_back(sequence.tokens.size());
  for (const RankPlan& plan : PlanBatches(sequences, 3, 12)) {
    std::vector<float> values;
    for (const wire::MicroBatch& batch : plan.micro_batches) {
      values.insert(values.end(), batch.target_tokens().begin(), batch.target_tokens().end());
    }
    ASSERT_OK(UnpackTargets(plan, values, by_sequence));
  }
  for (size_t i = 0; i < sequences.size(); ++i) {
    for (size_t token = 0; token < by_sequence[i].size(); ++token) {
      EXPECT_EQ(by_sequence[i][token],
                sequences[i].IsTarget(token) ? sequences[i].tokens[token] : 0);
    }
  }
}

TEST(BatchPlan, APromptIsPackedOnceAndEqualSamplesSpreadEvenly) {
  for (const RankPlan& plan : PlanBatches(Repeated(8, Tokens(10, 1), Tokens(4, 2)), 2, 4096)) {
    ASSERT_EQ(plan.micro_batches.size(), 1);
    EXPECT_EQ(plan.micro_batches[0].tokens_size(), 10 + 4 * 3);
  }
}

TEST(BatchPlan, AGroupIsSplitToFillAMicroBatchOnlyIfItsPromptIsShort) {
  const auto sizes = [](int prompt) {
    std::vector<Sequence> sequences;
    for (int group = 0; group < 4; ++group)
      std::ranges::move(Repeated(8, Tokens(prompt, 1), Tokens(65, 2)),
                        std::back_inserter(sequences));
    EXPECT_EQ(TokensOfLargestGroup(sequences), prompt + 512);
    std::vector<int> tokens;
    const std::vector<RankPlan> plans = PlanBatches(sequences, 1, 1024);
    for (const wire::MicroBatch& batch : plans[0].micro_batches)
      tokens.push_back(batch.tokens_size());
    return tokens;
  };
  EXPECT_THAT(sizes(90), ElementsAre(602, 602, 602, 602));
  EXPECT_THAT(sizes(2), testing::SizeIs(3));
}

TEST(BatchPlan, ARanksMicroBatchesAreOfEvenSize) {
  // Filled one after the other, they would have 9 samples and 1.
  const std::vector<RankPlan> plans = PlanBatches(Repeated(10, {1}, Tokens(11, 2)), 1, 100);
  EXPECT_THAT(plans[0].micro_batches,
              ElementsAre(testing::Property(&wire::MicroBatch::tokens_size, 51),
                          testing::Property(&wire::MicroBatch::tokens_size, 51)));
}

TEST(BatchPlan, AFieldThatDoesNotFitItsDeclaredAxesIsRefused) {
  wire::MicroBatch batch =
      PlanBatches(Repeated(1, {1, 2, 3}, {1, 2, 3}), 1, 99)[0].micro_batches[0];
  EXPECT_THAT(CheckMicroBatch(batch, 3), FailsWith("vocabulary"));
  batch.add_ref_logprobs(0);
  EXPECT_THAT(CheckMicroBatch(batch, 4), FailsWith("1 ref_logprobs where its axes call for 3"));
}

TEST(MergeTurns, TurnsThatExtendEachOtherAreOneSequenceWhoseTargetsAreTheSampledTokens) {
  const auto turn = [](const Tokens& prompt, const Tokens& sampled) {
    Turn made = {{prompt}, {}};
    made.completion.tokens = sampled;
    for (const int32_t token : sampled)
      made.completion.logprobs.push_back(static_cast<float>(-token));
    return made;
  };
  // The third turn's template has rewritten the first reply.
  const std::vector<Sequence> merged = MergeTurns(std::vector{
      turn({1, 2}, {3, 4}), turn({1, 2, 3, 4, 5, 6}, {7}), turn({1, 2, 4, 5, 6, 7, 8}, {9})});
  ASSERT_EQ(merged.size(), 2);
  EXPECT_THAT(merged[0].prefix->tokens, ElementsAre(1, 2));
  EXPECT_THAT(merged[0].tokens, ElementsAre(3, 4, 5, 6, 7));
  EXPECT_THAT(merged[0].mask, ElementsAre(true, true, false, false, true));
  EXPECT_THAT(merged[0].rollout_logprobs, ElementsAre(-3, -4, 0, 0, -7));
  EXPECT_THAT(merged[1].prefix->tokens, ElementsAre(1, 2, 4, 5, 6, 7, 8));
  EXPECT_THAT(merged[1].tokens, ElementsAre(9));
}

}  // namespace
}  // namespace rankherd
