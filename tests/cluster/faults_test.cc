// Faults of collectives, which the built-in actors cannot be made to have.
#include "agent/gpus.h"
#include "tests/cluster/jobs.h"

namespace rankherd {
namespace {

// By back end. No mismatch may depend on a timeout, so the test would give up before that ran out.
class Mismatches : public Jobs, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    timeouts_.mutable_progress()->set_seconds(3600);
    if (GetParam() != "Nccl" || CountGpus() > 0) return;
    ASSERT_FALSE(GpuRequired());
    GTEST_SKIP() << "needs a GPU";
  }

  v1::Error Expect(const std::string& mishap, std::string_view summary,
                   const std::set<std::string>& culprits = {"rank/1"}) {
    v1::Error error =
        RunToError(GetParam() + ":" + mishap, v1::Error::COLLECTIVE_MISMATCH, culprits);
    EXPECT_THAT(error.summary(), HasSubstr(std::string(summary)));
    return error;
  }
};

TEST_P(Mismatches, OfOperationAreNamed) {
  const v1::Error error =
      Expect("operation", "rank/1 entered broadcast(root 0) #3 of first (a) with f32[4, 6]; ");
  EXPECT_THAT(EvidenceText(error, "calls"), HasSubstr("entered all_reduce #3 of first (a)"));
  EXPECT_THAT(EvidenceText(error, "collectives"),
              HasSubstr("all_reduce #2 of first (in step) with f32[4, 6]: completed"));
  Expect("root", "broadcast(root 2)");
  Expect("reduction", "all_reduce(max)");
}

TEST_P(Mismatches, OfTensorAreNamed) {
  Expect("size", "(a) with f32[4, 5]; the other 2 ranks have f32[4, 6]");
  Expect("shape", "f32[6, 4]");
  Expect("empty", "f32[4, 0]");
  Expect("dtype", "i32[4, 6]");
  Expect("parts", "rank/1 sends 12 bytes to rank/0, which expects 8");
}

TEST_P(Mismatches, OfOrderAreNamedByLabel) {
  Expect("order", "rank/1 entered all_reduce #3 of first (b)");
  Expect("skip", "the other 2 ranks entered all_reduce #3 of first (a)");
  Expect("cycle",
         "a cycle of waits: rank/1 entered all_reduce #2 of second (a), which needs rank/");
}

TEST_P(Mismatches, WithRanksThatHaveReturnedBlameTheMinority) {
  Expect("early_return", "rank/1 returned from run without joining; the other 2 ranks entered");
  Expect("one_too_many", "; the other 2 ranks returned from run without joining");
}

TEST_P(Mismatches, ThatAreTiesNameBothSides) {
  Expect("send_size", "entered send(0 to 1) #1 of first (a) with f32[5]", {"rank/0", "rank/1"});
  Expect("no_send", "rank/0 returned from run without joining", {"rank/0", "rank/1"});
  Expect("third_is_late", "1 rank had not come that far", {"rank/0", "rank/1"});
}

INSTANTIATE_TEST_SUITE_P(On, Mismatches, testing::Values("Ucc", "Nccl"),
                         [](const auto& info) { return info.param; });

class Stalls : public Jobs {
 protected:
  Stalls() { timeouts_.mutable_progress()->set_seconds(2); }
};

TEST_F(Stalls, AConstructorHasTheDeadlineOfStartUp) {
  timeouts_.mutable_startup()->set_seconds(8);
  const v1::Error error = RunToError("constructor:hang", v1::Error::WORKER_HUNG, {"probe/1"});
  EXPECT_THAT(error.hint(), HasSubstr("timeouts.startup"));
  EXPECT_THAT(EvidenceText(error, "waiting"),
              HasSubstr("probe/0,2 wait for probe/1 in the rendezvous of all"));
}

TEST_F(Stalls, ADriverThatPollsDoesNotHideADeadlock) {
  RunToError("poll", v1::Error::COLLECTIVE_MISMATCH, {"rank/0", "rank/1"});
}

TEST_F(Jobs, ADeferredReplyThatMissesItsDeadlineIsAHang) {
  EXPECT_THAT(RunToError("deferred:late", v1::Error::WORKER_HUNG, {"probe/2"}).summary(),
              HasSubstr("asking the judge"));
}

TEST_F(Jobs, ACallThatAnotherThreadWillYetMakeIsNoDeadlock) { RunToSuccess("late call"); }

TEST_F(Jobs, AConstructorThatNeverJoinsItsGroupIsAMismatch) {
  RunToError("constructor:return", v1::Error::COLLECTIVE_MISMATCH, {"probe/1"});
}

TEST_F(Jobs, BulkTransferOnBusyCoresIsNoDeath) {
  timeouts_.mutable_node()->set_seconds(2);
  timeouts_.mutable_frozen()->set_seconds(2);
  RunToSuccess("bulk");
}

}  // namespace
}  // namespace rankherd
