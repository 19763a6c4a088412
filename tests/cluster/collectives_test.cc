// Runs the cases of conformance.cc in real workers, on each back end and size of group.
#include <map>

#include "tests/cluster/harness.h"
#include "tests/cluster/test_actors.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

class Collectives : public testing::TestWithParam<std::tuple<std::string, int>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) != "Nccl" || Trio().device() == "cuda") return;
    ASSERT_FALSE(GpuRequired());
    GTEST_SKIP() << "the NCCL conformance suite needs a GPU";
  }

  static absl::Status Run(const std::string& name) {
    const auto& [backend, ranks] = GetParam();
    static auto& actors = *new std::map<std::string, Future<ActorGroup<Conformance>>>();
    if (!actors.contains(backend))
      actors.emplace(backend, Trio().Create<Conformance>(backend, TextOf(backend)));
    RH_ASSIGN(const ActorGroup<Conformance> group, actors.at(backend).Get());
    RH_TRY(ThisJob().CreateGroup("conformance", TrioRanks(ranks)));

    // Ranks beyond the group's size repeat the last one's future.
    std::vector<Future<Text>> runs;
    runs.reserve(kTrioSize);
    for (int rank = 0; rank < kTrioSize; ++rank) {
      runs.push_back(rank < ranks ? group.Call(rank, Conformance::kRun, TextOf(name))
                                  : runs.back());
    }
    return AwaitAll(runs[0], runs[1], runs[2]);
  }
};

TEST_P(Collectives, AllReduceTakesSumsMaximaAndMinima) { EXPECT_OK(Run("all_reduce")); }
TEST_P(Collectives, AllReduceGivesEveryRankTheSameBits) { EXPECT_OK(Run("same_bits")); }
TEST_P(Collectives, AllGatherOrdersByRank) { EXPECT_OK(Run("all_gather")); }
TEST_P(Collectives, ReduceScatterGivesEachRankItsShare) { EXPECT_OK(Run("reduce_scatter")); }
TEST_P(Collectives, AllToAllTakesUnevenAndEmptyParts) { EXPECT_OK(Run("all_to_all")); }
TEST_P(Collectives, BroadcastWorksFromEveryRoot) { EXPECT_OK(Run("broadcast")); }
TEST_P(Collectives, SendsArriveInOrderBetweenEveryPair) { EXPECT_OK(Run("send")); }
TEST_P(Collectives, ABarrierHoldsAllUntilTheLastArrives) { EXPECT_OK(Run("barrier")); }
TEST_P(Collectives, ManyCanBeUnderWayAtOnce) { EXPECT_OK(Run("overlap")); }
TEST_P(Collectives, AnAbortReleasesAWaitForAnAbsentPeer) { EXPECT_OK(Run("abort")); }
TEST_P(Collectives, ARankMayCloseWhileOthersStillWaitForItsData) { EXPECT_OK(Run("close")); }
TEST_P(Collectives, MisuseIsRefusedBeforeAnyDataMoves) { EXPECT_OK(Run("misuse")); }

INSTANTIATE_TEST_SUITE_P(InDriver, Collectives,
                         testing::Combine(testing::Values("Ucc", "Nccl"), testing::Values(1, 2, 3)),
                         [](const auto& info) {
                           return absl::StrCat(std::get<0>(info.param), "_",
                                               std::get<1>(info.param));
                         });

}  // namespace
}  // namespace rankherd
