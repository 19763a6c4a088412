#include "training/recovery/survivors.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace rankherd {
namespace {

constexpr int kLost = 0;

// Each rank has committed `step`, after one update in each step, and has had so many updates.
std::optional<PeerRecovery> SalvageOf(const Mesh& mesh, int step, const std::vector<int>& updates) {
  std::vector<wire::HeldState> held(updates.size());
  for (size_t rank = 0; rank < held.size(); ++rank) {
    if (updates[rank] == kLost) continue;
    held[rank].set_weight_version(updates[rank]);
    held[rank].mutable_committed()->set_step(step);
    held[rank].mutable_committed()->set_weight_version(step);
  }
  return PlanPeerRecovery(held, mesh, step);
}

TEST(Survivors, EachTensorParallelShardIsRefilledFromAReplicaThatHasIt) {
  const PeerRecovery peer_recovery =
      SalvageOf({.dp = 2, .tp = 2}, 7, {kLost, 7, 7, kLost}).value_or(PeerRecovery());
  EXPECT_EQ(peer_recovery.refill.weight_version(), 7);
  EXPECT_EQ(peer_recovery.lost_ranks, 2);
  EXPECT_THAT(peer_recovery.refill.sources(), testing::ElementsAre(1, 0, 1, 0));
}

TEST(Survivors, StagesAndExpertsHaveReplicasOfTheirOwn) {
  const Mesh mesh = {.dp = 4, .pp = 2, .ep = 2};
  const PeerRecovery peer_recovery =
      SalvageOf(mesh, 7, {7, 7, 7, 7, 7, 7, kLost, 7}).value_or(PeerRecovery());
  EXPECT_THAT(peer_recovery.refill.sources(), testing::ElementsAre(-1, -1, -1, -1, 3, 3, 3, 3));
  EXPECT_THAT(peer_recovery.refill.expert_sources(),
              testing::ElementsAre(-1, -1, -1, -1, 0, -1, 0, -1));
  EXPECT_FALSE(SalvageOf(mesh, 7, {7, 7, 7, 7, kLost, 7, kLost, 7}));
  EXPECT_FALSE(SalvageOf({.pp = 2}, 7, {7, kLost}));
}

TEST(Survivors, ARankThatHasMovedPastTheStepIsNoSource) {
  EXPECT_THAT(SalvageOf({.dp = 3}, 7, {7, 8, kLost}).value_or(PeerRecovery()).refill.sources(),
              testing::ElementsAre(0, 0, 0));
  EXPECT_FALSE(SalvageOf({.dp = 2}, 7, {8, kLost}));
}

TEST(Survivors, StateThatNoOtherRankHoldsIsLost) {
  EXPECT_FALSE(SalvageOf({.dp = 2, .tp = 2}, 7, {kLost, 7, kLost, 7}));
  EXPECT_FALSE(SalvageOf({.dp = 2, .zero = 1}, 7, {7, kLost}));
  EXPECT_TRUE(SalvageOf({.dp = 2, .zero = 1}, 7, {7, 7}));
  EXPECT_FALSE(SalvageOf({.dp = 2}, 7, {kLost, kLost}));
}

// Of a job that has ended after step 7, on two stages of dp 2 x tp 2. Each of `ranks` is whole.
std::optional<std::vector<std::vector<int>>> SharesOf(const std::vector<int>& ranks, int period) {
  std::vector<wire::SurvivorState> survivors;
  for (const int rank : ranks) {
    wire::SurvivorState& survivor = survivors.emplace_back();
    survivor.set_rank(rank);
    survivor.set_ranks(8);
    survivor.set_stage_ranks(4);
    survivor.set_period(period);
    survivor.mutable_held()->mutable_committed()->set_step(7);
  }
  return AssignShardsToSurvivors(survivors, NewestCommitted(survivors), "policy");
}

TEST(Survivors, AReplicaWritesTheFileOfARankThatIsGone) {
  using Shares = std::vector<std::vector<int>>;
  EXPECT_EQ(SharesOf({0, 3, 4, 5, 7}, 2), (Shares{{0, 2}, {3, 1}, {4, 6}, {5}, {7}}));
  EXPECT_FALSE(SharesOf({0, 1, 2, 3, 5, 7}, 2));
  EXPECT_FALSE(SharesOf({0, 1, 2, 3, 4, 5, 6}, 4));
}

}  // namespace
}  // namespace rankherd
