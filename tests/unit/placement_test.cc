#include "scheduler/placement.h"

#include <set>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

TEST(Placement, AGangTakesTheFullestNodeThatHoldsItWhole) {
  const auto result = Place(
      {"", {2}},
      {{"large", false, 4, {0, 1, 2, 3}}, {"small", false, 1, {0}}, {"snug", false, 4, {1, 3}}});
  EXPECT_THAT(std::get<Placement>(result).gangs[0], ElementsAre(Seat{"snug", 1}, Seat{"snug", 3}));
}

TEST(Placement, NotNowIsToldFromNever) {
  const std::vector<NodeCapacity> nodes = {{"n", false, 2, {1}}};
  EXPECT_TRUE(std::get<NoPlacement>(Place({"", {2}}, nodes)).fits_later);
  EXPECT_FALSE(std::get<NoPlacement>(Place({"", {2, 1}}, nodes)).fits_later);
  EXPECT_THAT(std::get<NoPlacement>(Place({"cuda", {1}}, nodes)).reason, HasSubstr("1 GPU slot"));
}

TEST(Placement, AJobWithNoPreferenceGetsGpusWhereThereAreAny) {
  const std::vector<NodeCapacity> nodes = {{"plain", false, 1, {0}}, {"gpu", true, 1, {0}}};
  EXPECT_EQ(std::get<Placement>(Place({"", {1}}, nodes)).home_node, "gpu");
  EXPECT_FALSE(std::get<Placement>(Place({"cpu", {2}}, nodes)).on_gpus);
}

TEST(Placement, AllGangsGetDistinctFreeSlotsExactlyWhenThereAreEnough) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<NodeCapacity> nodes;
    std::set<std::pair<std::string, int>> free;
    for (int i = dice.Roll(1, 5); i > 0; --i) {
      NodeCapacity& node =
          nodes.emplace_back(NodeCapacity{std::to_string(i), false, dice.Roll(0, 8), {}});
      for (int slot = 0; slot < node.slots; ++slot) {
        if (dice.Roll(0, 3) == 0) continue;
        node.free_slots.push_back(slot);
        free.emplace(node.name, slot);
      }
    }
    const std::vector<int> sizes = {dice.Roll(1, 6), dice.Roll(1, 6)};
    const auto result = Place({"", sizes}, nodes);
    const auto* placement = std::get_if<Placement>(&result);
    ASSERT_EQ(placement != nullptr, sizes[0] + sizes[1] <= std::ssize(free));
    for (size_t gang = 0; placement != nullptr && gang < sizes.size(); ++gang) {
      EXPECT_EQ(placement->gangs[gang].size(), sizes[gang]);
      for (const Seat& seat : placement->gangs[gang])
        EXPECT_EQ(free.erase({seat.node, seat.slot}), 1);
    }
  }
}

}  // namespace
}  // namespace rankherd
