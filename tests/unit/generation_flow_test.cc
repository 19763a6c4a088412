// The decisions of a driver about generation: which replica gets a request, and which groups a step
// trains on.
#include "recipes/rl/group_choice.h"
#include "tests/support/testing.h"
#include "training/roles/generation_router.h"

namespace rankherd {
namespace {

using ::testing::FieldsAre;
using ::testing::Optional;

TEST(GenerationRouter, ARequestWaitsForRoomAndGoesToTheEmptiestReplica) {
  GenerationRouter router(/*replicas=*/2, /*rows=*/4);
  for (const auto& [request, samples] : {std::pair(0, 4), {1, 2}, {2, 2}, {3, 1}, {4, 9}})
    router.Add(request, samples, 0);
  EXPECT_THAT(router.Assign(), ElementsAre(FieldsAre(0, 0), FieldsAre(1, 1), FieldsAre(2, 1)));
  router.FinishSample(0);
  router.ReportWaiting(0, 1);
  EXPECT_THAT(router.Assign(), IsEmpty());
  EXPECT_EQ(router.Remove(3), std::nullopt);
  EXPECT_EQ(router.Remove(2), 1);
  EXPECT_THAT(router.Assign(), ElementsAre(FieldsAre(4, 1)));
  EXPECT_FALSE(router.has_backlog());
}

TEST(GenerationRouter, AConversationStaysWithItsReplicaUntilTheCachesAreEmptied) {
  GenerationRouter router(/*replicas=*/2, /*rows=*/4);
  router.Add(0, 4, 7);
  router.Add(1, 1, 7);
  EXPECT_THAT(router.Assign(), ElementsAre(FieldsAre(0, 0), FieldsAre(1, 0)));
  router.ForgetConversations();
  router.Add(2, 1, 7);
  EXPECT_THAT(router.Assign(), ElementsAre(FieldsAre(2, 1)));
}

TEST(ChooseGroups, ASlowGroupIsPassedOverUntilItIsDue) {
  const std::vector<GroupInFlight> groups = {{3, false}, {3, true}, {4, true}, {4, true}};
  EXPECT_THAT(ChooseGroups(groups, 2, 2, 2), Optional(ElementsAre(1, 2)));
  EXPECT_EQ(ChooseGroups(groups, 3, 2, 2), std::nullopt);
}

TEST(ChooseGroups, NoGroupIsPassedOverForOneOfALaterEpoch) {
  std::vector<GroupInFlight> groups = {{9, false, 0}, {9, true, 0}, {9, true, 1}, {9, true, 1}};
  EXPECT_THAT(ChooseGroups(groups, 1, 1, 1), Optional(ElementsAre(1)));
  EXPECT_EQ(ChooseGroups(groups, 1, 2, 2), std::nullopt);
  groups[0].ready = true;
  EXPECT_THAT(ChooseGroups(groups, 1, 3, 3), Optional(ElementsAre(0, 1, 2)));
}

TEST(ChooseGroups, EveryGroupIsTrainedInTimeInWhateverOrderGroupsFinish) {
  int overtaken = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int per_step = dice.Roll(1, 5);
    const int staleness = dice.Roll(0, 4);
    std::vector<GroupInFlight> groups;
    for (int step = 1; step <= 12; ++step) {
      const int wanted = per_step * (1 + dice.Roll(0, staleness));
      while (std::ssize(groups) < wanted) groups.push_back({step + staleness});
      std::optional<std::vector<size_t>> chosen;
      while (!(chosen = ChooseGroups(groups, step, per_step, per_step))) {
        ASSERT_FALSE(std::ranges::all_of(groups, &GroupInFlight::ready));
        groups[dice.Roll(0, static_cast<int>(groups.size()) - 1)].ready = true;
      }
      ASSERT_EQ(chosen->size(), per_step);
      overtaken += chosen->front() > 0 ? 1 : 0;
      for (auto index = chosen->rbegin(); index != chosen->rend(); ++index) {
        ASSERT_TRUE(groups[*index].ready);
        ASSERT_GE(groups[*index].due, step);
        groups.erase(groups.begin() + static_cast<int64_t>(*index));
      }
    }
  }
  EXPECT_GT(overtaken, 100);
}

}  // namespace
}  // namespace rankherd
