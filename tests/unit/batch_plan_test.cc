#include "batch/batch_plan.h"

#include <deque>
#include <numeric>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

using Tokens = std::vector<int32_t>;

// Every token is unique, so a context says exactly where it came from.
class RandomSamples {
 public:
  RandomSamples(Dice& dice, int count) {
    std::span<const int32_t> prompt;
    for (int i = 0; i < count; ++i) {
      if (i == 0 || dice.Roll(0, 2) == 0) prompt = Fresh(dice.Roll(1, 9));
      views.push_back({.prompt = prompt, .response = Fresh(dice.Roll(1, 9)), .weight = 1});
    }
  }

  std::vector<SampleView> views;
  int32_t next_token = 1;

 private:
  std::span<const int32_t> Fresh(int length) {
    Tokens& tokens = storage_.emplace_back(length);
    for (int32_t& token : tokens) token = next_token++;
    return tokens;
  }

  std::deque<Tokens> storage_;
};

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

TEST(BatchPlan, EveryResponseTokenIsATargetOnceWithItsTrueContext) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const RandomSamples samples(dice, 1 + seed % 17);
    const int budget = dice.Roll(1, 60);
    const std::vector<RankPlan> plans = PlanBatches(samples.views, dice.Roll(1, 4), budget);

    std::vector<Tokens> expected;
    for (const SampleView& sample : samples.views) {
      Tokens context(sample.prompt.begin(), sample.prompt.end());
      for (const int32_t token : sample.response) {
        context.push_back(token);
        expected.push_back(context);
      }
    }
    std::vector<Tokens> planned;
    for (const RankPlan& plan : plans) {
      EXPECT_EQ(plan.micro_batches.size(), plans.front().micro_batches.size());
      for (const wire::MicroBatch& batch : plan.micro_batches) {
        ASSERT_OK(CheckMicroBatch(batch, samples.next_token));
        EXPECT_TRUE(batch.tokens_size() <= budget || batch.segment_lengths_size() <= 2);
        for (int target = 0; target < batch.target_tokens_size(); ++target) {
          if (batch.target_weights(target) != 0) planned.push_back(ContextOf(batch, target));
        }
      }
    }
    EXPECT_EQ(planned, expected);
  }
}

TEST(BatchPlan, ValuesOfTargetsReturnToTheirSamples) {
  Dice dice(1);
  const RandomSamples samples(dice, 11);
  std::vector<std::vector<float>> by_sample(11);
  for (const RankPlan& plan : PlanBatches(samples.views, 3, 12)) {
    std::vector<float> values;
    for (const wire::MicroBatch& batch : plan.micro_batches) {
      values.insert(values.end(), batch.target_tokens().begin(), batch.target_tokens().end());
    }
    ASSERT_OK(UnpackTargets(plan, values, samples.views, by_sample));
  }
  for (size_t i = 0; i < by_sample.size(); ++i) {
    EXPECT_THAT(by_sample[i], testing::ElementsAreArray(samples.views[i].response));
  }
}

TEST(BatchPlan, APromptIsPackedOnceAndEqualSamplesSpreadEvenly) {
  const Tokens prompt(10, 1);
  const Tokens response(4, 2);
  const std::vector<SampleView> samples(8, {.prompt = prompt, .response = response});
  for (const RankPlan& plan : PlanBatches(samples, 2, 4096)) {
    ASSERT_EQ(plan.micro_batches.size(), 1);
    EXPECT_EQ(plan.micro_batches[0].tokens_size(), 10 + 4 * 3);
  }
}

TEST(BatchPlan, ARanksMicroBatchesAreOfEvenSize) {
  const Tokens prompt(1, 1);
  const Tokens response(11, 2);
  const std::vector<SampleView> samples(10, {.prompt = prompt, .response = response});
  // Filled one after the other, they would have 9 samples and 1.
  const std::vector<RankPlan> plans = PlanBatches(samples, 1, 100);
  EXPECT_THAT(plans[0].micro_batches,
              ElementsAre(testing::Property(&wire::MicroBatch::tokens_size, 51),
                          testing::Property(&wire::MicroBatch::tokens_size, 51)));
}

TEST(BatchPlan, AFieldThatDoesNotFitItsDeclaredAxesIsRefused) {
  const Tokens tokens = {1, 2, 3};
  const std::vector<SampleView> samples = {{.prompt = tokens, .response = tokens}};
  wire::MicroBatch batch = PlanBatches(samples, 1, 99)[0].micro_batches[0];
  EXPECT_THAT(CheckMicroBatch(batch, 3), FailsWith("vocabulary"));
  batch.add_ref_logprobs(0);
  EXPECT_THAT(CheckMicroBatch(batch, 4), FailsWith("1 ref_logprobs where its axes call for 3"));
}

}  // namespace
}  // namespace rankherd
