#include <cmath>
#include <set>

#include "rankherd/v1/job.pb.h"
#include "recipes/grpo/advantage.h"
#include "recipes/rl/aggregation.h"
#include "tests/support/testing.h"
#include "training/data/prompt_order.h"

namespace rankherd {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;

TEST(Advantage, UnscoredSamplesStayOutOfTheBaseline) {
  // The mean of 1 and 0 is 0.5, and their n-1 deviation is the root of 0.5.
  const double expected = 0.5 / (std::sqrt(0.5) + 1e-6);
  EXPECT_THAT(GroupAdvantages(std::vector<double>{1, NAN, 0, INFINITY}),
              ElementsAre(DoubleNear(expected, 1e-12), 0, DoubleNear(-expected, 1e-12), 0));
}

TEST(Advantage, IsExactlyZeroWithoutTwoDifferentRewards) {
  EXPECT_THAT(GroupAdvantages(std::vector<double>(7, 0.1)), Each(0.0));
  EXPECT_THAT(GroupAdvantages(std::vector<double>{3, NAN}), Each(0.0));
  EXPECT_THAT(GroupAdvantages(std::vector<double>{NAN, NAN}), Each(0.0));
}

template <class Function>
void ExpectChoices(std::string_view key, std::span<const Variant<Function>> variants) {
  std::vector<std::string> names;
  names.reserve(variants.size());
  for (const Variant<Function>& variant : variants) names.emplace_back(variant.name);
  const v1::Key& rule =
      v1::JobSpec::Grpo::descriptor()->FindFieldByName(key)->options().GetExtension(v1::key);
  EXPECT_THAT(rule.one_of(), testing::ElementsAreArray(names));
  EXPECT_EQ(rule.default_(), names.front());
}

TEST(Variants, AreThoseThatAJobFileMayName) {
  ExpectChoices("advantage", Estimators());
  ExpectChoices("loss", Aggregations());
}

TEST(PromptOrder, SkipsNoPromptAndRepeatsNoneInAStep) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int prompts = dice.Roll(1, 12);
    const int per_step = dice.Roll(1, prompts);
    PromptOrder order(prompts, seed, /*shuffle=*/true);
    std::vector<int> uses(prompts);
    for (int step = 0; step < 20; ++step) {
      const std::vector<int> peeked = order.Peek(per_step);
      const std::vector<int> batch = order.Next(per_step);
      ASSERT_EQ(batch, peeked);
      ASSERT_EQ(std::set(batch.begin(), batch.end()).size(), per_step);
      for (const int prompt : batch) ++uses[prompt];
      ASSERT_LE(std::ranges::max(uses) - std::ranges::min(uses), 1);
    }
  }
}

TEST(PromptOrder, FollowsTheSeedAndTheEpochOrElseTheFile) {
  EXPECT_THAT(PromptOrder(4, 9, false).Next(4), ElementsAre(0, 1, 2, 3));
  PromptOrder order(50, 1, true);
  const std::vector<int> first_epoch = order.Next(50);
  EXPECT_EQ(PromptOrder(50, 1, true).Next(50), first_epoch);
  EXPECT_NE(PromptOrder(50, 2, true).Next(50), first_epoch);
  EXPECT_NE(order.Next(50), first_epoch);
}

TEST(PromptOrder, AnotherGoesOnFromItsPositionAfterAnyStep) {
  for (int seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    const int prompts = dice.Roll(1, 9);
    PromptOrder order(prompts, seed, /*shuffle=*/true);
    for (int step = 0; step < 12; ++step) {
      PromptOrder resumed(prompts, seed, /*shuffle=*/true);
      resumed.Seek(order.Position());
      const int count = dice.Roll(1, prompts);
      ASSERT_EQ(resumed.Next(count), order.Next(count)) << seed;
      ASSERT_EQ(resumed.Position().SerializeAsString(), order.Position().SerializeAsString());
    }
  }
}

TEST(PromptOrder, UnfinishedPromptsComeFirstAfterASeekAndAreNotCountedTwice) {
  PromptOrder order(6, 0, /*shuffle=*/false);
  order.Next(5);
  PromptOrder resumed(6, 0, /*shuffle=*/false);
  resumed.Seek(order.Position({1, 3, 4}));
  EXPECT_EQ(resumed.drawn(), 2);
  EXPECT_THAT(resumed.Next(2), ElementsAre(1, 3));
  order.Seek(resumed.Position({3}));
  EXPECT_THAT(order.Next(4), ElementsAre(3, 4, 5, 0));
  EXPECT_EQ(order.drawn(), 7);
}

}  // namespace
}  // namespace rankherd
