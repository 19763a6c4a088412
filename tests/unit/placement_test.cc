#include "scheduler/placement.h"

#include <algorithm>
#include <set>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

Demand Gangs(const std::string& device, const std::vector<int>& sizes, int together = 1) {
  Demand demand = {device, {}};
  for (const int size : sizes) demand.gangs.push_back({size, together});
  return demand;
}

TEST(Placement, AGangTakesTheFullestNodeThatHoldsItWhole) {
  const auto result = Place(
      Gangs("", {2}),
      {{"large", false, 4, {0, 1, 2, 3}}, {"small", false, 1, {0}}, {"snug", false, 4, {1, 3}}});
  EXPECT_THAT(std::get<Placement>(result).gangs[0], ElementsAre(Seat{"snug", 1}, Seat{"snug", 3}));
}

TEST(Placement, NotNowIsToldFromNever) {
  const std::vector<NodeCapacity> nodes = {{"n", false, 2, {1}}};
  EXPECT_TRUE(std::get<NoPlacement>(Place(Gangs("", {2}), nodes)).fits_later);
  EXPECT_FALSE(std::get<NoPlacement>(Place(Gangs("", {2, 1}), nodes)).fits_later);
  EXPECT_THAT(std::get<NoPlacement>(Place(Gangs("cuda", {1}), nodes)).reason,
              AllOf(HasSubstr("1 GPU slot"), HasSubstr("n has no GPU")));
}

TEST(Placement, SlotsThatAddUpDoNotHoldAGroupThatMustShareANode) {
  const auto refusal = std::get<NoPlacement>(
      Place(Gangs("", {4}, 4),
            {{"a", false, 3, {0, 1, 2}}, {"b", false, 2, {0, 1}}, {"c", false, 3, {0, 1, 2}}}));
  EXPECT_FALSE(refusal.fits_later);
  EXPECT_THAT(refusal.shortfalls, ElementsAre("a, c: each has 3 slots, 1 short of a group",
                                              "b has 2 slots, 2 short of a group"));
}

TEST(Placement, GpusGoToAJobWithNoPreferenceAndLastToOneForTheCpu) {
  const std::vector<NodeCapacity> nodes = {{"gpu", true, 1, {0}}, {"plain", false, 1, {0}}};
  EXPECT_EQ(std::get<Placement>(Place(Gangs("", {1}), nodes)).home_node, "gpu");
  EXPECT_EQ(std::get<Placement>(Place(Gangs("cpu", {1}), nodes)).home_node, "plain");
  EXPECT_FALSE(std::get<Placement>(Place(Gangs("cpu", {2}), nodes)).on_gpus);
}

TEST(Placement, AGangGetsDistinctFreeSlotsOnTheFewestNodesExactlyWhenItsGroupsFit) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int together = dice.Roll(1, 4);
    const int groups = dice.Roll(1, 5);
    std::vector<NodeCapacity> nodes;
    std::set<Seat> free;
    for (int i = dice.Roll(1, 6); i > 0; --i) {
      NodeCapacity& node =
          nodes.emplace_back(NodeCapacity{std::to_string(i), false, dice.Roll(0, 8), {}});
      for (int slot = 0; slot < node.slots; ++slot) {
        if (dice.Roll(0, 3) == 0) continue;
        node.free_slots.push_back(slot);
        free.insert({node.name, slot});
      }
    }
    int fewest = 99;
    for (unsigned subset = 0; subset < 1U << nodes.size(); ++subset) {
      size_t room = 0;
      for (size_t i = 0; i < nodes.size(); ++i)
        room += (subset >> i & 1) * (nodes[i].free_slots.size() / together);
      if (std::cmp_greater_equal(room, groups)) fewest = std::min(fewest, std::popcount(subset));
    }

    const auto result = Place(Gangs("", {groups * together}, together), nodes);
    const auto* placement = std::get_if<Placement>(&result);
    ASSERT_EQ(placement != nullptr, fewest < 99);
    if (placement == nullptr) continue;
    EXPECT_EQ(NodesOf(*placement).size(), fewest);
    const std::vector<Seat>& seats = placement->gangs[0];
    ASSERT_EQ(seats.size(), groups * together);
    for (size_t rank = 0; rank < seats.size(); ++rank) {
      EXPECT_EQ(free.erase(seats[rank]), 1);
      EXPECT_EQ(seats[rank].node, seats[rank - rank % together].node);
    }
  }
}

TEST(Placement, SeveralGangsAreAllPlacedOrNoneIs) {
  const std::vector<NodeCapacity> nodes = {{"a", false, 3, {0, 1, 2}}, {"b", false, 2, {0, 1}}};
  EXPECT_THAT(
      std::get<Placement>(Place(Gangs("", {1, 3, 1}), nodes)).gangs,
      ElementsAre(ElementsAre(Seat{"b", 0}), ElementsAre(Seat{"a", 0}, Seat{"a", 1}, Seat{"a", 2}),
                  ElementsAre(Seat{"b", 1})));
  EXPECT_TRUE(std::holds_alternative<NoPlacement>(Place(Gangs("", {3, 3}), nodes)));
}

}  // namespace
}  // namespace rankherd
