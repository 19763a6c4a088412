#include "training/recovery/survivors.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace rankherd {
namespace {

// Of a job that has ended after step 7, on two stages of dp 2 x tp 2. Each of `ranks` is whole.
std::optional<std::vector<std::vector<int>>> SharesOf(const std::vector<int>& ranks, int period) {
  std::vector<wire::SurvivorState> survivors;
  for (const int rank : ranks) {
    wire::SurvivorState& survivor = survivors.emplace_back();
    survivor.set_rank(rank);
    survivor.set_ranks(8);
    survivor.set_stage_ranks(4);
    survivor.set_period(period);
    survivor.mutable_held()->mutable_committed()->mutable_state()->set_step(7);
  }
  return AssignShardsToSurvivors(survivors, survivors.front().held().committed().state(), "policy");
}

TEST(Survivors, AReplicaWritesTheFileOfARankThatIsGone) {
  using Shares = std::vector<std::vector<int>>;
  EXPECT_EQ(SharesOf({0, 3, 4, 5, 7}, 2), (Shares{{0, 2}, {3, 1}, {4, 6}, {5}, {7}}));
  EXPECT_FALSE(SharesOf({0, 1, 2, 3, 5, 7}, 2));
  EXPECT_FALSE(SharesOf({0, 1, 2, 3, 4, 5, 6}, 4));
}

TEST(Survivors, AShardOfASnapshotIsWrittenNearACopyAndTheWorkIsShared) {
  std::vector<wire::SurvivorState> survivors(4);
  for (int i = 0; i < 3; ++i) {
    survivors[i].mutable_held();
    survivors[i].set_node(i < 2 ? "n0" : "n1");
  }
  std::vector<wire::StoredShard> shards;
  for (const char* node : {"n0", "n0", "n0", "n2"})
    shards.emplace_back().add_copies()->mutable_agent()->set_node(node);
  EXPECT_THAT(AssignStoredShards(survivors, shards), testing::ElementsAre(0, 1, 0, 2));
  EXPECT_THAT(AssignStoredShards(std::span(survivors).last(1), shards), testing::Each(-1));
}

}  // namespace
}  // namespace rankherd
