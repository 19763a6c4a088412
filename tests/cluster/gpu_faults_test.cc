// Faults of a GPU's streams and of NCCL, which only a simulated GPU can be made to have.
#include <csignal>

#include "tests/cluster/jobs.h"
#include "tests/support/simulated_gpus.h"

namespace rankherd {
namespace {

class GpuFaults : public Jobs {
 protected:
  void SetUp() override {
    if (!GpusAreSimulated()) GTEST_SKIP() << "needs tests/with-simulated-gpus";
  }
};

class GpuStalls : public GpuFaults {
 protected:
  GpuStalls() { timeouts_.mutable_progress()->set_seconds(2); }
};

TEST_F(GpuStalls, AStreamThatStallsIsBlamedThoughItsHostRanAhead) {
  const v1::Error error = RunToError("Nccl:compute_stalls", v1::Error::WORKER_HUNG, {"rank/1"});
  EXPECT_THAT(
      error.summary(),
      HasSubstr(
          "it has enqueued all_reduce #3 of first (a), and its device has not come that far"));
  EXPECT_THAT(EvidenceText(error, "last_collective"),
              HasSubstr("#4 of first (b) with f32[4, 6]: enqueued"));
  EXPECT_THAT(EvidenceText(error, "waiting"),
              HasSubstr("rank/0,2 wait for rank/1 in all_reduce #3"));
}

TEST_F(GpuStalls, AStreamThatAdvancesKeepsItsBlockedHostAlive) { RunToSuccess("Nccl:slow_device"); }

TEST_F(GpuStalls, ACollectiveThatAllHaveEnteredBlamesNobodyWithoutEvidence) {
  const v1::Error error = RunToError("Nccl:links_stall", v1::Error::NETWORK_FAULT, {});
  EXPECT_THAT(error.summary(), HasSubstr("all ranks have entered all_reduce #3 of first (a)"));
  EXPECT_EQ(EvidenceText(error, "unreachable"), "[]");
  EXPECT_THAT(EvidenceText(error, "adapters"), HasSubstr("lo (127.0.0.1): up"));
}

TEST_F(GpuStalls, DuringStartUpACollectiveHasThatDeadline) {
  RunToSuccess("Nccl:links_stall_at_start");
}

TEST_F(GpuFaults, CollectivesOfTwoGroupsMayOverlapBecauseNcclIsGivenALaunchOrder) {
  RunToSuccess("Nccl:overlap");
}

TEST_F(GpuFaults, ADeviceErrorIsReportedWhileTheHostIsBlocked) {
  const v1::Error error = RunToError("Nccl:async_error", v1::Error::DEVICE_ERROR, {"rank/1"});
  EXPECT_EQ(EvidenceText(error, "call"), "\"ncclCommGetAsyncError\"");
  EXPECT_EQ(EvidenceText(error, "code"), "1");
  EXPECT_EQ(EvidenceText(error, "device"),
            absl::StrCat("\"cuda:", 1 % simulated_gpu::InstalledGpus(), "\""));
}

TEST_F(GpuFaults, ASystemErrorWithNoDeathBehindItIsItsRanksOwn) {
  RunToError("Nccl:system_error", v1::Error::DEVICE_ERROR, {"rank/1"});
}

TEST_F(GpuFaults, RecordsAreCheckedBeforeADeviceErrorIsBlamed) {
  RunToError("Nccl:mismatch_breaks_another", v1::Error::COLLECTIVE_MISMATCH, {"rank/1"});
}

TEST_F(GpuFaults, AllGroupsAreAbortedAndAnAbortThatNeverReturnsEndsInSigkill) {
  const v1::Error error = RunToError("Nccl:abort_blocks", v1::Error::WORKER_CRASHED, {"rank/1"});
  for (const v1::ActorRef& survivor : error.affected()) EXPECT_NE(kill(survivor.pid(), 0), 0);
  EXPECT_THAT(LogOf("rank/2"), testing::ContainsRegex("abort blocks.*abort blocks"));
}

TEST_F(GpuFaults, AnAbortDoesNotWaitForAThreadThatIsBlockedOnAnEvent) {
  const v1::Error error = RunToError("Nccl:events_block", v1::Error::WORKER_CRASHED, {"rank/1"});
  std::vector<int64_t> aborts;
  for (const v1::ActorRef& survivor : error.affected()) {
    if (survivor.role() == "rank")
      aborts.push_back(GpuCounts(survivor.pid()).aborted_communicators);
  }
  EXPECT_THAT(aborts, ElementsAre(2, 2));
}

}  // namespace
}  // namespace rankherd
